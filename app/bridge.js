// What Streamlit's charts lack: clicks on a heatmap, and a download button outside the chart.
export default function ({ setTriggerValue }) {
  const holder = (element) => element.closest?.("[class*='st-key-figure-']");

  function report({ points: [point], event }, plot) {
    const chart = holder(plot).className.match(/st-key-figure-(\S+)/)[1];
    const { x, y, customdata, data } = point;
    setTriggerValue("click", { chart, x, y, name: data.name, first: customdata?.[0], time: event?.timeStamp });
  }

  function listen({ target }) {
    const plot = target.closest?.(".js-plotly-plot");
    if (!plot?.on || !holder(plot)) return;
    if (plot.lensListener) plot.removeListener("plotly_click", plot.lensListener);
    plot.lensListener = (click) => report(click, plot);
    plot.on("plotly_click", plot.lensListener);
  }

  function download(event) {
    if (!event.target.closest?.("[class*='st-key-svg-'] button")) return;
    event.stopPropagation();
    holder(event.target).querySelector(".modebar-btn[data-title^='Download']")?.click();
  }

  // Streamlit may call this again without cleaning up.
  window.lensListeners?.abort();
  const listeners = (window.lensListeners = new AbortController());
  document.addEventListener("pointerdown", listen, { capture: true, signal: listeners.signal });
  document.addEventListener("click", download, { capture: true, signal: listeners.signal });
  return () => listeners.abort();
}
