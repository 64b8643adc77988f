// Keeps the browser's history to one entry for each thing that the user does. address.py feeds it.

const LINKS = "[data-testid=stTopNavLink], [data-testid=stTopNavDropdownLink], [data-testid=stSidebarNavLink]";

/** By path: the parameters with which a page was left. */
const leftWith = new Map();
let told = { shared: [], openings: {} };

// A drawing of the old page may still be on its way, for which Streamlit would add an entry, and then another for the
// new page. So nothing is added between a change of page and the next thing that the user does.
let isTurning = false;
const addEntry = history.pushState.bind(history);
history.pushState = (...entry) => (isTurning ? history.replaceState(...entry) : addEntry(...entry));
for (const type of ["pointerdown", "keydown"]) addEventListener(type, () => (isTurning = false), { capture: true });

/** Returns the URL of another page: with the shared parameters as they are, and its own as it was left. */
function destination(link) {
  const url = new URL(link.href);
  if (url.pathname === location.pathname) return new URL(location.href);
  const own = new URLSearchParams(leftWith.get(url.pathname) ?? told.openings[url.pathname.split("/").pop()]);
  const isShared = ([name]) => told.shared.includes(name);
  const shared = [...new URLSearchParams(location.search)].filter(isShared);
  url.search = new URLSearchParams([...shared, ...[...own].filter((entry) => !isShared(entry))]);
  return url;
}

// Streamlit's own links clear the parameters, first in an entry for the page that is left. It follows the history
// faithfully, though, so a link is made into a step of the history.
function follow(event) {
  const link = event.target.closest?.(LINKS);
  if (!link) return;
  const url = destination(link);
  link.href = url; // for a new tab, and for a link that is copied
  if (event.type !== "click") return;
  event.stopPropagation();
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (url.href === location.href) return;
  leftWith.set(location.pathname, location.search);
  addEntry({}, "", url);
  isTurning = true;
  dispatchEvent(new PopStateEvent("popstate"));
  if (link.dataset.testid === "stTopNavDropdownLink") {
    link.dispatchEvent(new KeyboardEvent("keydown", { key: "Escape", bubbles: true })); // closes its menu
  }
}

for (const type of ["click", "pointerdown"]) document.addEventListener(type, follow, { capture: true });

export default function ({ data }) {
  told = data;
  // Runs that were chosen for the user go into the URL without an entry of their own.
  const url = new URL(location.href);
  const named = JSON.stringify(url.searchParams.getAll("run"));
  if (!data.runs || !data.replaces.some((runs) => JSON.stringify(runs) === named)) return;
  url.searchParams.delete("run");
  url.search = new URLSearchParams([...data.runs.map((run) => ["run", run]), ...url.searchParams]);
  history.replaceState({}, "", url);
}
