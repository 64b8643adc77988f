// Scrolls to the card in which it stands, once for each occasion. views/screen.py feeds it.
let lastOccasion;

export default function ({ parentElement, data: occasion }) {
  if (occasion === lastOccasion) return;
  lastOccasion = occasion;
  const head = parentElement.closest("[class*='st-key-card-']").querySelector(".lens-head");
  head.style.scrollMarginBottom = "20rem"; // for what stands below the title
  head.scrollIntoView({ block: "nearest" });
}
