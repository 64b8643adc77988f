// Fits a figure of plot/grid.py to the width that it really has, which the server does not know.

const NARROWEST_PANEL = 210; // pixels, with the panel's share of the gaps
const PHONE = 520;
const COLUMN_GAP = 76;
const TITLE_LINE = 16;
const COLOR_BAR_BELOW = 64;

const ruler = document.createElement("canvas").getContext("2d");

/** Returns each panel's two axes, its title and its height in pixels, in the order in which they are stacked. */
function panelsOf(layout) {
  const plotHeight = layout.height - layout.margin.t - layout.margin.b;
  return layout.meta.panels.map((number) => {
    const [x, y] = [layout[`xaxis${number}`], layout[`yaxis${number}`]];
    const isTitle = (note) => note.name === "title" && note.xref === `x${number} domain`;
    const height = (y.domain[1] - y.domain[0]) * plotHeight;
    return { x, y, height, top: (1 - y.domain[1]) * plotHeight, title: layout.annotations?.find(isTitle) };
  });
}

/** Returns the rows in which the server laid the panels out. */
function givenRows(panels) {
  const inReadingOrder = panels.toSorted((a, b) => a.top - b.top || a.x.domain[0] - b.x.domain[0]);
  return [...Map.groupBy(inReadingOrder, (panel) => panel.top).values()];
}

/** Puts the panels in fewer columns. Each gets the labels that only the first of its row, or the last row, had. */
function restacked(panels, rows, columns, room) {
  for (const row of rows) {
    row.forEach((panel, place) => {
      panel.y.title ??= row[place - 1]?.y.title;
      panel.y.showticklabels = row[0].y.showticklabels;
    });
  }
  const gap = COLUMN_GAP / room;
  const share = (1 - gap * (columns - 1)) / columns;
  panels.forEach((panel, place) => {
    const left = (place % columns) * (share + gap);
    panel.x.domain = [left, Math.min(1, left + share)];
  });
  return [...Map.groupBy(panels, (_, place) => Math.floor(place / columns)).values()];
}

/** Breaks a title's lines between words, so that none is wider than `width`. */
function wrapped(title, width, family) {
  const wrapLine = (line) => {
    ruler.font = `${line.includes("<b>") ? "bold 13px" : "11px"} ${family}`;
    let used = 0;
    const words = line.split(/ (?![^<]*>)/).map((word, place) => {
      const length = ruler.measureText(`${word.replace(/<[^>]*>/g, "").replace(/&#?\w+;/g, "x")} `).width;
      const breaks = place > 0 && word !== "" && used + length > width;
      used = breaks ? length : used + length;
      return breaks ? `<br>${word}` : word;
    });
    return words.join(" ");
  };
  return title.split("<br>").map(wrapLine).join("<br>");
}

function titleHeight(row) {
  const lines = Math.max(...row.map((panel) => panel.title?.text.split("<br>").length ?? 0));
  return lines ? 14 + TITLE_LINE * lines : 0;
}

/** Gives each row its place, with room above it for its titles, and returns the height of all. */
function placeRows(rows, leastGap, below) {
  const tops = [];
  let height = 0;
  rows.forEach((row, place) => {
    height += place ? Math.max(leastGap, below + titleHeight(row)) : 0;
    tops.push(height);
    height += Math.max(...row.map((panel) => panel.height));
  });
  rows.forEach((row, place) => {
    for (const panel of row) {
      panel.y.domain = [Math.max(0, 1 - (tops[place] + panel.height) / height), 1 - tops[place] / height];
    }
  });
  return height;
}

/** Changes `layout` to suit this width, and a legend of this height above the panels. */
function fit(layout, width, legendHeight) {
  layout.width = width;
  if (!layout.meta?.panels?.length) return;
  const { margin } = layout;
  const panels = panelsOf(layout);
  const colorBar = width < PHONE ? layout.coloraxis?.colorbar : undefined;
  if (colorBar) margin.r = 10;
  const room = width - margin.l - margin.r;

  let rows = givenRows(panels);
  let leastGap = rows.length > 1 ? rows[1][0].top - rows[0][0].height : 0;
  const across = Math.max(...rows.map((row) => row.length));
  if (across > 1 && room / across < NARROWEST_PANEL) {
    rows = restacked(panels, rows, room < 2 * NARROWEST_PANEL ? 1 : 2, room);
    leastGap = 0;
  }
  for (const row of rows) {
    row.forEach(({ title, x }, place) => {
      const end = row.slice(place + 1).find((next) => next.title)?.x.domain[0] ?? 1 + margin.r / room;
      if (title) title.text = wrapped(title.text, (end - x.domain[0]) * room - 4, layout.font.family);
      // Long labels to the left take some of the panel's width, which is known only once they are drawn.
      if (x.title) x.title.text = wrapped(x.title.text, 0.8 * (x.domain[1] - x.domain[0]) * room, layout.font.family);
    });
  }

  const height = placeRows(rows, leastGap, margin.b);
  const above = Math.max(8, titleHeight(rows[0]));
  if (colorBar) {
    const place = { orientation: "h", x: 0, xanchor: "left", xpad: 0, y: -margin.b / height, yanchor: "top" };
    Object.assign(colorBar, place, { len: room, title: { ...colorBar.title, side: "bottom" } });
    margin.b += COLOR_BAR_BELOW;
  }
  const legendLeft = width < PHONE ? -margin.l / room : 0;
  Object.assign(layout.legend, { x: legendLeft, xanchor: "left", y: 1 + above / height, maxheight: 2000 });
  margin.t = above + 14 + legendHeight;
  layout.height = margin.t + height + margin.b;
}
