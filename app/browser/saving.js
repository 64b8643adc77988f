// Saves a file in the browser. Its data is a line with the file's name, and then its content.
const saved = new Set();

export default function ({ data, key }) {
  if (saved.has(key)) return; // Streamlit calls this again when the theme changes
  saved.add(key);
  const end = data.indexOf("\n".charCodeAt(0));
  const download = new TextDecoder().decode(data.subarray(0, end));
  const href = URL.createObjectURL(new Blob([data.subarray(end + 1)], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download }).click();
  return () => URL.revokeObjectURL(href);
}
