// A plotly chart that is updated in place, and so keeps its zoom and its hidden lines. charts.py feeds it.

const KEPT_CHARTS = 24;
/** Whoever moves on sooner than this is not kept waiting by the drawing of a next step. */
const PAUSE_MILLISECONDS = 150;

/** By key. A chart outlives Streamlit's element, which is made anew whenever something above it comes or goes. */
const charts = new Map();
let library;

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function loadPlotly(url) {
  library ??= new Promise((onload, onerror) => {
    window.PlotlyConfig = { MathJaxConfig: "local" };
    document.head.append(Object.assign(document.createElement("script"), { src: url, onload, onerror }));
  });
  return library;
}

/**
 * It keeps the user's place itself. With plotly's `uirevision`, a zoom would end whenever new values change an axis's
 * own range, as they do on a loss, and a hidden line would pass to whichever trace takes its place.
 */
class Chart {
  /** The layouts and the traces, by their digests. */
  pieces = new Map();
  /** By axis. */
  zooms = {};
  hidden = [];
  tool = matchMedia("(pointer: coarse)").matches ? false : null; // a finger must scroll the page
  lines = [];

  constructor(key) {
    this.key = key;
    const sheet = () => new Sheet(() => this.config, (drawn) => this.listen(drawn));
    [this.front, this.back] = [sheet(), sheet()];
    this.back.plot.inert = true;
    const button = (className, label, onclick) => element("button", { className, onclick }, label);
    const buttons = [
      button("unzoom", "Reset zoom", () => this.resetZoom()),
      button("svg", "SVG", () => this.saveImage()),
      button("csv", "CSV", () => this.report("csv", Date.now())),
    ];
    this.root = element("div", { className: "lens-chart" }, this.front.plot, this.back.plot);
    this.root.append(element("div", { className: "lens-downloads" }, ...buttons));
    this.mount = new Mount(this.root, ({ data, setTriggerValue }) => {
      this.report = setTriggerValue;
      this.receive(data.show);
      this.draw();
    });
    new ResizeObserver(() => this.draw()).observe(this.root);
  }

  /** Keeps the pieces that a message brings, and returns whether its figure is whole with those that came before. */
  completes({ digests, fresh }) {
    for (const [digest, text] of Object.entries(fresh)) {
      if (!this.pieces.has(digest)) this.pieces.set(digest, JSON.parse(text));
    }
    return digests.every((digest) => this.pieces.has(digest));
  }

  /** Takes the message with the figure to show. */
  receive(message) {
    if (!this.completes(message)) return this.report("lost", Date.now());
    const { digests, height, is_clickable } = message;
    this.pieces = new Map(digests.map((digest) => [digest, this.pieces.get(digest)]));
    Object.assign(this, { digests, height });
    this.forgetOtherRuns();
    this.root.classList.toggle("clickable", is_clickable);
    this.root.toggleAttribute("data-drawing", true);
    if (!this.front.shown) this.front.plot.style.minHeight = `${height ?? this.pieces.get(digests[0]).height}px`;
  }

  forgetOtherRuns() {
    const [, ...traces] = this.figure(this.digests);
    const lines = traces.filter((trace) => trace.legendrank === undefined).map(identity);
    if (!lines.some((line) => this.lines.includes(line))) this.zooms = {}; // these are other runs altogether
    const areAllHidden = lines.every((line) => this.hidden.includes(line));
    if (areAllHidden && this.lines.some((line) => !lines.includes(line))) this.hidden = []; // the visible ones went
    this.lines = lines;
  }

  figure(digests) {
    return digests.map((digest) => this.pieces.get(digest));
  }

  /** Returns all that decides how a figure looks here and now. */
  view(digests) {
    const { color, fontFamily, colorScheme } = getComputedStyle(this.root);
    const { height, zooms, hidden, tool } = this;
    const [width, font, isDark] = [this.root.clientWidth, { color, family: fontFamily }, colorScheme === "dark"];
    return { digests, width, height, font, isDark, zooms, hidden, tool };
  }

  /** Drawings wait for each other. */
  inTurn(drawing) {
    this.drawing = Promise.allSettled([this.drawing, library]).then(() => this.root.clientWidth && drawing());
    return this.drawing;
  }

  /** Brings the figure to the screen, unless it is there as it should be. */
  draw() {
    return this.inTurn(async () => {
      if (!this.digests) return;
      const view = this.view(this.digests);
      const wanted = JSON.stringify(view);
      // Under the pointer a sheet stays, with its hover text and any drag that has begun.
      if (this.front.shown !== wanted && this.back.shown === wanted && !this.front.plot.matches(":hover")) {
        [this.front, this.back] = [this.back, this.front];
        [this.front.plot.inert, this.back.plot.inert] = [false, true];
      }
      if (this.front.shown !== wanted) await this.front.draw(this.figure(this.digests), view);
      this.root.classList.toggle("zoomed", this.front.isZoomed);
      this.root.removeAttribute("data-drawing");
    });
  }

  /** Draws, out of sight, the figure that will probably be asked for next. */
  async drawAhead(message) {
    if (!this.completes(message)) return;
    const [figure, present] = [this.figure(message.digests), this.digests];
    await Promise.allSettled([...charts.values()].map((chart) => chart.drawing));
    await pause(PAUSE_MILLISECONDS);
    this.inTurn(async () => {
      await pause(0); // a key that was pressed while another chart was drawn comes first
      const view = this.view(message.digests);
      if (this.digests === present && this.back.shown !== JSON.stringify(view)) await this.back.draw(figure, view);
    });
  }

  /** Saves the figure in its template's ink. The text of the dark theme could not be read on white paper. */
  saveImage() {
    const { data, layout } = this.front.plot;
    const figure = { data, layout: { ...layout, font: { family: layout.font.family } } };
    Plotly.downloadImage(figure, { format: "svg", filename: this.key, width: layout.width, height: layout.height });
  }

  resetZoom() {
    this.zooms = {};
    this.draw();
  }

  get config() {
    const reset = { name: "reset", title: "Reset axes", icon: Plotly.Icons.home, click: () => this.resetZoom() };
    // Plotly makes the whole chart anew if its configuration is another object.
    this.settings ??= { displaylogo: false, doubleClick: false, showTips: false, modeBarButtons: [["zoom2d", "pan2d", reset]] };
    return this.settings;
  }

  listen(sheet) {
    const { plot } = sheet;
    /** Notes a change that the user has made, and that plotly has drawn already. */
    const note = (change) => {
      Object.assign(this, change);
      sheet.shown = JSON.stringify({ ...JSON.parse(sheet.shown), ...change });
    };
    plot.style.minHeight = "";
    plot.on("plotly_doubleclick", () => this.resetZoom());
    plot.on("plotly_restyle", () => {
      note({ hidden: plot.data.filter((trace) => trace.visible === "legendonly").map(identity) });
    });
    plot.on("plotly_relayout", (changes) => {
      if ("dragmode" in changes) note({ tool: changes.dragmode });
      for (const name of Object.keys(changes).flatMap((change) => change.match(AXIS) ?? [])) {
        note({ zooms: { ...this.zooms, [name]: { range: [...plot.layout[name].range], meaning: sheet.meanings.get(name) } } });
        sheet.isZoomed = true;
        this.root.classList.add("zoomed");
      }
    });
    // Plotly puts off a hover that follows another closely. If it comes due while the button is down, the click is lost.
    plot.addEventListener("mousedown", () => Plotly.Fx.unhover(plot), { capture: true });
    plot.on("plotly_click", ({ points: [{ x, y, customdata, data }] }) => {
      if (!this.root.classList.contains("clickable")) return;
      const values = ArrayBuffer.isView(customdata) ? Array.from(customdata) : (customdata ?? null);
      this.report("click", { x, y, name: data.name, customdata: values, first: values?.[0], time: Date.now() });
    });
  }
}

/** Returns the chart with this key, and drops those that have gone unused for longest. */
function chartFor(key) {
  const chart = charts.get(key) ?? new Chart(key);
  charts.delete(key);
  charts.set(key, chart);
  for (const old of [...charts.values()].slice(0, -KEPT_CHARTS)) {
    for (const sheet of [old.front, old.back]) Plotly.purge(sheet.plot);
    charts.delete(old.key);
  }
  return chart;
}

async function show(call) {
  const chart = chartFor(call.data.show.key);
  const onRemoval = chart.mount.take(call);
  await Promise.all([library, chart.drawing]); // so that Streamlit shows a failure
  return onRemoval;
}

export default function (call) {
  const { data } = call;
  loadPlotly(data.library);
  if (data.show) return show(call);
  for (const message of data.ahead ?? []) charts.get(message.key)?.drawAhead(message);
}
