// One plotly graph of a chart. A chart has two, so that it can draw the next step out of sight.

const AXIS = /^[xy]axis\d*/;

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

class Sheet {
  plot = element("div", { className: "lens-sheet" });
  /** The view that is drawn, as JSON. */
  shown = "";
  /** By axis. */
  meanings = new Map();
  isZoomed = false;

  constructor(config, onFirstDrawing) {
    Object.assign(this, { config, onFirstDrawing });
  }

  /** Draws a layout and its traces as `Chart.view` says. */
  async draw([layout, ...traces], view) {
    const isNew = !this.plot.on;
    this.shown = JSON.stringify(view);
    this.legendHeight ??= layout.showlegend ? 29 : 0;
    await this.react(layout, traces, view);
    if (isNew) this.onFirstDrawing(this);
    // Only a drawn legend has a height. It seldom changes, so a move of the slider is drawn once.
    const legendHeight = Number(this.plot.querySelector(".legend .bg")?.getAttribute("height") ?? this.legendHeight);
    if (Math.abs(legendHeight - this.legendHeight) > 4) {
      this.legendHeight = legendHeight;
      await this.react(layout, traces, view);
    }
  }

  react(given, traces, { width, height, font, isDark, zooms, hidden, tool }) {
    const layout = structuredClone(given);
    layout.font = { ...font, ...layout.font };
    layout.height = height ?? layout.height;
    layout.legend ??= {};
    layout.modebar = { bgcolor: "transparent", color: isDark ? "#6b7280" : "#b4b9c2", activecolor: font.color };
    if (tool !== null) layout.dragmode = tool;
    this.zoom(layout, zooms);
    fit(layout, width, layout.showlegend ? this.legendHeight : 0);
    keepNumbersLevel(layout);
    const data = traces.map((trace) => ({ ...trace, ...(hidden.includes(identity(trace)) && { visible: "legendonly" }) }));
    return Plotly.react(this.plot, data, layout, this.config());
  }

  zoom(layout, zooms) {
    this.isZoomed = false;
    for (const name of Object.keys(layout).filter((name) => AXIS.test(name))) {
      this.meanings.set(name, meaning(layout, name)); // now, since plotly writes into the layout that it is given
      if (zooms[name]?.meaning !== this.meanings.get(name)) continue;
      Object.assign(layout[name], { range: [...zooms[name].range], autorange: false });
      this.isZoomed = true;
    }
  }
}
