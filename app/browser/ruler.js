// Tells the server how wide the card is in which it stands. views/screen.py feeds it.
export default function ({ parentElement, data: { known, step }, setStateValue }) {
  let timer;
  const observer = new ResizeObserver(([{ contentRect }]) => {
    const width = Math.floor(contentRect.width / step) * step;
    clearTimeout(timer);
    if (width > 0 && width !== known) timer = setTimeout(() => setStateValue("width", width), 100);
  });
  observer.observe(parentElement.closest("[class*='st-key-card-']"));
  return () => {
    observer.disconnect();
    clearTimeout(timer);
  };
}
