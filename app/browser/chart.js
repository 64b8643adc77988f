// A plotly chart that is updated in place, and so keeps its zoom and its hidden lines. charts.py feeds it.

const KEPT_CHARTS = 24;
const AXIS = /^[xy]axis\d*/;

/** By key. A chart outlives Streamlit's element, which is made anew whenever something above it comes or goes. */
const charts = new Map();
let library;

function loadPlotly(url) {
  library ??= new Promise((onload, onerror) => {
    window.PlotlyConfig = { MathJaxConfig: "local" };
    document.head.append(Object.assign(document.createElement("script"), { src: url, onload, onerror }));
  });
  return library;
}

/** Returns what a line is known by from figure to figure. Its name may hold the step. */
const identity = (trace) => trace.legendgroup ?? trace.name;

/** Returns the first line of the title of an axis's panel, without the step. */
function subject(layout, axisName) {
  const xref = `x${axisName.slice("xaxis".length)} domain`;
  const title = layout.annotations?.find((note) => note.name === "title" && note.xref === xref);
  return title?.text.split("<br>")[0].replace(/ · step [\d,]+/g, "");
}

/** Returns what an axis measures, and of what. A zoom is kept only while that stays the same. */
function meaning(layout, axisName) {
  const axis = layout[axisName];
  return JSON.stringify([subject(layout, axisName), axis.type, axis.title?.text, axis.categoryarray]);
}

/** Spares plotly measuring every number on a horizontal axis to see whether it must be turned. It spaces them itself. */
function keepNumbersLevel(layout) {
  for (const [name, axis] of Object.entries(layout)) {
    if (name.startsWith("xaxis") && axis.title && !axis.type && !axis.tickvals) axis.tickangle ??= 0;
  }
}

class Chart {
  pieces = new Map(); // the layout and the traces, by their digests
  zooms = new Map(); // by axis
  meanings = new Map(); // by axis
  hidden = new Set();
  legendHeight = 0;
  lines = [];

  constructor(key) {
    this.key = key;
    this.plot = element("div");
    const button = (className, label, onclick) => element("button", { className, onclick }, label);
    const buttons = [
      button("unzoom", "Reset zoom", () => this.resetZoom()),
      button("svg", "SVG", () => this.saveImage()),
      button("csv", "CSV", () => this.report("csv", Date.now())),
    ];
    this.root = element("div", { className: "lens-chart" }, this.plot);
    this.root.append(element("div", { className: "lens-downloads" }, ...buttons));
    new ResizeObserver(() => this.draw()).observe(this.root);
  }

  /** Takes a message, which holds only the pieces that the one before it lacked. */
  receive({ digests, fresh, height, is_clickable }) {
    if (!digests.every((digest) => digest in fresh || this.pieces.has(digest))) {
      return this.report("lost", Date.now());
    }
    this.pieces = new Map(digests.map((digest) => [digest, this.pieces.get(digest) ?? JSON.parse(fresh[digest])]));
    Object.assign(this, { digests, height });
    this.root.classList.toggle("clickable", is_clickable);
    this.root.toggleAttribute("data-drawing", true);
    if (!this.shown) this.plot.style.minHeight = `${height ?? this.pieces.get(digests[0]).height}px`;
  }

  /** Draws the figure, unless it is on the screen as it should be. Drawings wait for each other. */
  draw() {
    this.drawing = Promise.allSettled([this.drawing, library]).then(async () => {
      const width = this.root.clientWidth;
      if (!width || !this.digests) return;
      const { color, fontFamily, colorScheme } = getComputedStyle(this.root);
      const wanted = JSON.stringify([this.digests, this.height, width, color]);
      if (wanted !== this.shown) {
        this.shown = wanted;
        await this.react(width, { color, family: fontFamily }, colorScheme === "dark");
      }
      this.root.removeAttribute("data-drawing");
    });
    return this.drawing;
  }

  async react(width, font, isDark) {
    const [given, ...traces] = this.digests.map((digest) => this.pieces.get(digest));
    const lines = traces.filter((trace) => trace.legendrank === undefined).map(identity);
    if (!lines.some((line) => this.lines.includes(line))) this.zooms.clear(); // these are other runs altogether
    const areAllHidden = lines.every((line) => this.hidden.has(line));
    if (areAllHidden && this.lines.some((line) => !lines.includes(line))) this.hidden.clear(); // the visible ones went
    this.lines = lines;

    const drawOnce = () => {
      const layout = structuredClone(given);
      layout.font = { ...font, ...layout.font };
      layout.height = this.height ?? layout.height;
      layout.modebar = { bgcolor: "transparent", color: isDark ? "#6b7280" : "#b4b9c2", activecolor: font.color };
      if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false; // a finger must scroll the page
      this.keepPlace(layout);
      fit(layout, width, layout.showlegend ? this.legendHeight : 0);
      keepNumbersLevel(layout);
      const data = traces.map((trace) => ({ ...trace, ...(this.hidden.has(identity(trace)) && { visible: "legendonly" }) }));
      return Plotly.react(this.plot, data, layout, this.config);
    };
    const isNew = !this.plot.on;
    if (isNew) this.legendHeight = given.showlegend ? 29 : 0;
    await drawOnce();
    if (isNew) this.listen();
    // Only a drawn legend has a height. It seldom changes, so a move of the slider is drawn once.
    const legendHeight = Number(this.plot.querySelector(".legend .bg")?.getAttribute("height") ?? this.legendHeight);
    if (Math.abs(legendHeight - this.legendHeight) > 4) {
      this.legendHeight = legendHeight;
      await drawOnce();
    }
  }

  /**
   * `uirevision` keeps the chosen tool. Left to it, a zoom would end whenever new values change an axis's own range,
   * as they do on a loss, and a hidden line would pass to whichever trace takes its place.
   */
  keepPlace(layout) {
    layout.uirevision = this.key;
    layout.legend = { ...layout.legend, uirevision: false };
    let isZoomed = false;
    for (const name of Object.keys(layout).filter((name) => AXIS.test(name))) {
      const [axis, zoom] = [layout[name], this.zooms.get(name)];
      this.meanings.set(name, meaning(layout, name)); // now, since plotly writes into the layout that it is given
      axis.uirevision = false;
      if (zoom?.meaning !== this.meanings.get(name)) continue;
      Object.assign(axis, { range: [...zoom.range], autorange: false });
      isZoomed = true;
    }
    this.root.classList.toggle("zoomed", isZoomed);
  }

  /** Saves the figure in its template's ink. The text of the dark theme could not be read on white paper. */
  saveImage() {
    const { data, layout } = this.plot;
    const figure = { data, layout: { ...layout, font: { family: layout.font.family } } };
    Plotly.downloadImage(figure, { format: "svg", filename: this.key, width: layout.width, height: layout.height });
  }

  resetZoom() {
    this.zooms.clear();
    this.shown = "";
    this.draw();
  }

  get config() {
    const reset = { name: "reset", title: "Reset axes", icon: Plotly.Icons.home, click: () => this.resetZoom() };
    // Plotly makes the whole chart anew if its configuration is another object.
    this.settings ??= { displaylogo: false, doubleClick: false, showTips: false, modeBarButtons: [["zoom2d", "pan2d", reset]] };
    return this.settings;
  }

  listen() {
    const { plot } = this;
    plot.style.minHeight = "";
    plot.on("plotly_doubleclick", () => this.resetZoom());
    plot.on("plotly_restyle", () => {
      this.hidden = new Set(plot.data.filter((trace) => trace.visible === "legendonly").map(identity));
    });
    plot.on("plotly_relayout", (changes) => {
      for (const name of Object.keys(changes).flatMap((change) => change.match(AXIS) ?? [])) {
        const axis = plot.layout[name];
        this.zooms.set(name, { range: [...axis.range], meaning: this.meanings.get(name) });
        this.root.classList.add("zoomed");
      }
    });
    plot.on("plotly_click", ({ points: [{ x, y, customdata, data }] }) => {
      if (!this.root.classList.contains("clickable")) return;
      const values = ArrayBuffer.isView(customdata) ? Array.from(customdata) : (customdata ?? null);
      this.report("click", { x, y, name: data.name, customdata: values, first: values?.[0], time: Date.now() });
    });
  }
}

export default async function ({ data, parentElement, setTriggerValue }) {
  const loading = loadPlotly(data.library);
  if (!data.key) return; // it was only asked to load plotly early
  const chart = charts.get(data.key) ?? new Chart(data.key);
  charts.delete(data.key);
  charts.set(data.key, chart);
  for (const [key, old] of [...charts].slice(0, -KEPT_CHARTS)) {
    Plotly.purge(old.plot);
    charts.delete(key);
  }
  chart.report = setTriggerValue;
  chart.receive(data);
  if (chart.root.parentNode !== parentElement) parentElement.append(chart.root);
  await loading;
  await chart.draw();
}
