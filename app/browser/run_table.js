// The table of runs, which sorts, filters and chooses. run_table.py feeds it. Every text is set as text, never as HTML.

const ECHO_MILLISECONDS = 3000;
const inOrder = new Intl.Collator("en", { numeric: true }).compare;

/** Compares two cells' texts: as numbers if both are, such as 1,200 and 3e-4, and otherwise as words. */
function compare(a, b) {
  const [x, y] = [a, b].map((text) => Number(text.replaceAll(",", "")));
  return Number.isNaN(x - y) ? inOrder(a, b) : x - y;
}

class RunTable {
  sortedBy = null;
  direction = 1;
  lastChoice = -Infinity;

  constructor() {
    const hint = "Filter, as in: block lr=0.001";
    this.filter = element("input", { type: "search", placeholder: hint, ariaLabel: "Filter the runs" });
    this.filter.oninput = () => this.draw();
    this.count = element("span");
    const chooseListed = () => this.choose(this.matching().map((row) => row.name));
    this.only = element("button", { onclick: chooseListed }, "Choose only these");
    this.table = element("table");
    const bar = element("div", { className: "lens-filter" }, this.filter, this.count, this.only);
    this.root = element("div", {}, bar, element("div", { className: "lens-table runs" }, this.table));
  }

  receive({ columns, rows, chosen, is_filling }) {
    Object.assign(this, { columns, rows });
    // The answer to an earlier click must not undo a later one.
    const wait = this.lastChoice + ECHO_MILLISECONDS - performance.now();
    const isEcho = JSON.stringify(chosen) === JSON.stringify(this.chosen);
    clearTimeout(this.timer);
    if (isEcho || wait <= 0) Object.assign(this, { chosen, lastChoice: -Infinity });
    else this.timer = setTimeout(() => this.receive({ columns, rows, chosen, is_filling }), wait);
    this.root.toggleAttribute("data-filling", is_filling);
    this.draw();
  }

  choose(names) {
    Object.assign(this, { chosen: names, lastChoice: performance.now() });
    this.report("choice", names);
    this.draw();
  }

  /** Returns the rows that have every word of the filter, in order. `column=text` asks for a cell's whole text. */
  matching() {
    const words = this.filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const text = (row, column) => (column === "run" ? row.name : row.cells[column].text);
    const has = (row, word) =>
      this.columns.some((column) => {
        const [own, start] = [text(row, column).toLowerCase(), `${column.toLowerCase()}=`];
        return own.includes(word) || (own && word.startsWith(start) && !compare(own, word.slice(start.length)));
      });
    const rows = this.rows.filter((row) => words.every((word) => has(row, word)));
    if (!this.columns.includes(this.sortedBy)) return rows;
    return rows.sort((first, second) => {
      const [a, b] = [text(first, this.sortedBy), text(second, this.sortedBy)];
      return !a - !b || this.direction * compare(a, b); // empty cells come last either way
    });
  }

  box(label, names) {
    const checked = names.length > 0 && names.every((name) => this.chosen.includes(name));
    const others = this.chosen.filter((name) => !names.includes(name));
    const onchange = () => this.choose(checked ? others : [...others, ...names]);
    return element("input", { type: "checkbox", ariaLabel: label, checked, onchange });
  }

  head(column) {
    const onclick = () => {
      this.direction = this.sortedBy === column ? -this.direction : 1;
      this.sortedBy = column;
      this.draw();
    };
    const order = this.direction > 0 ? "ascending" : "descending";
    const button = element("button", { onclick, ariaLabel: `Sort by ${column}` }, column);
    return element("th", { ariaSort: this.sortedBy === column ? order : "none" }, button);
  }

  row({ name, cells }) {
    const parts = this.columns.map((column) => {
      const { text, small, style } = cells[column];
      return element("td", {}, element("span", { className: style }, text), small ? element("small", {}, small) : "");
    });
    const dot = element("i", { className: "dot" });
    dot.style.background = cells.run.dot;
    parts[0].replaceChildren(element("label", { title: name }, this.box(name, [name]), dot, ...parts[0].childNodes));
    return element("tr", { className: this.chosen.includes(name) ? "chosen" : "" }, ...parts);
  }

  draw() {
    const rows = this.matching();
    const focused = this.table.contains(document.activeElement) && document.activeElement.ariaLabel;
    const heads = this.columns.map((column) => this.head(column));
    heads[0].prepend(this.box("Choose all that are listed", rows.map((row) => row.name)));
    const body = element("tbody", {}, ...rows.map((row) => this.row(row)));
    this.table.replaceChildren(element("thead", {}, element("tr", {}, ...heads)), body);
    const controls = [...this.table.querySelectorAll("[aria-label]")];
    controls.find((control) => control.ariaLabel === focused)?.focus({ preventScroll: true });

    const isFiltered = rows.length < this.rows.length;
    const listed = `${isFiltered ? `${rows.length} of ` : ""}${this.rows.length} ${this.rows.length > 1 ? "runs" : "run"}`;
    this.count.textContent = `${listed}, ${this.chosen.length} chosen`;
    this.only.hidden = !isFiltered || !rows.length;
  }
}

/** There is one, so that its filter and its order outlast a change of page. */
const table = new RunTable();
const mount = new Mount(table.root, ({ data, setTriggerValue }) => {
  table.report = setTriggerValue;
  table.receive(data);
});

export default (call) => mount.take(call);
