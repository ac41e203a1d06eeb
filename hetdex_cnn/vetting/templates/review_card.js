"use strict";
// Draws a card. Its scales, ranges and words come from panels.py and tiles.py. Text is only ever set as text.

const PAGE = JSON.parse(document.getElementById("page").textContent);
const byId = (id) => document.getElementById(id);

/** A new element with these properties, and these elements or strings inside. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function unpack(base64) {
  return Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
}

/** The red, green, blue and alpha of each of the 256 levels, between evenly spaced "#rrggbb" colours. */
function colourTable(steps) {
  const channel = (step, k) => parseInt(steps[step].slice(1 + 2 * k, 3 + 2 * k), 16);
  return Array.from({ length: 256 }, (_, level) => {
    const place = (level / 255) * (steps.length - 1);
    const below = Math.min(Math.floor(place), steps.length - 2);
    const mix = (k) => channel(below, k) + (place - below) * (channel(below + 1, k) - channel(below, k));
    return [mix(0), mix(1), mix(2), 255];
  });
}

const COLOURS = Object.fromEntries(Object.entries(PAGE.palettes).map(([name, steps]) => [name, colourTable(steps)]));

function paintTile(canvas, { rows, columns, levels, palette }) {
  const picture = new ImageData(columns, rows);
  unpack(levels).forEach((level, i) => {
    const fromTop = rows - 1 - Math.floor(i / columns);
    picture.data.set(COLOURS[palette][level], 4 * (fromTop * columns + (i % columns)));
  });
  Object.assign(canvas, { width: columns, height: rows }).getContext("2d").putImageData(picture, 0, 0);
  return canvas;
}

function tileFigure(tile) {
  return element("figure", { className: "tile" }, element("figcaption", {}, tile.title), paintTile(element("canvas"), tile));
}

/** How far across a tile the line lies, for its pointer. */
function linePlace({ columns }) {
  return `${(100 * (Math.floor(columns / 2) + 0.5)) / columns}%`;
}

function drawTiles(rows) {
  byId("cutouts").hidden = rows.length === 0;
  const tiles = rows.flat();
  byId("tiles").replaceChildren(...tiles.map(tileFigure));
  if (tiles.length === 0) return;

  const style = byId("cutouts").style;
  style.setProperty("--rows", rows.length);
  style.setProperty("--columns", rows[0].length);
  style.setProperty("--aspect", (rows[0].length * tiles[0].columns) / tiles[0].rows);
  style.setProperty("--line", linePlace(tiles[0]));
  const legends = [...new Set(tiles.map((tile) => tile.palette))].map((palette) => {
    const scale = element("i");
    scale.style.background = `linear-gradient(to right, ${PAGE.palettes[palette]})`;
    return element("span", {}, scale, PAGE.legends[palette]);
  });
  style.setProperty("--legends", legends.length);
  byId("legend").replaceChildren(...legends);
}

// A plot is drawn in a square of this size, with y counted downwards, and then stretched to fit.
const PLOT_SIZE = 1000;
const GAP = 0xffff;

/** The y of each point of a packed curve; null where it has no data. */
function curve(packed) {
  const bytes = new DataView(unpack(packed).buffer);
  return Array.from({ length: bytes.byteLength / 2 }, (_, i) => {
    const height = bytes.getUint16(2 * i, true);
    return height === GAP ? null : Math.round(10 * PLOT_SIZE * (1 - height / (GAP - 1))) / 10;
  });
}

/** The x of the left edge of bin i, of n whose centres span the plot. */
const binEdge = (i, n) => (((i - 0.5) * PLOT_SIZE) / (n - 1)).toFixed(1);

function stepPath(ys) {
  const step = (y, i) => {
    const start = i > 0 && ys[i - 1] !== null ? `V${y}` : `M${binEdge(i, ys.length)} ${y}`;
    return `${start}H${binEdge(i + 1, ys.length)}`;
  };
  return ys.map((y, i) => (y === null ? "" : step(y, i))).join("");
}

/** A bar for each bin, from its y to the same distance on the other side of zero. */
function bandPath(ys, zero) {
  const bar = (y, i) => {
    const left = binEdge(i, ys.length);
    return `M${left} ${y}H${binEdge(i + 1, ys.length)}V${(2 * zero - y).toFixed(1)}H${left}Z`;
  };
  return ys.map((y, i) => (y === null ? "" : bar(y, i))).join("");
}

function svgElement(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function plotFigure(plot) {
  const share = (value, [low, high]) => (value - low) / (high - low);
  const svg = svgElement("svg", { viewBox: `0 0 ${PLOT_SIZE} ${PLOT_SIZE}`, preserveAspectRatio: "none" });
  const draw = (kind, d) => svg.append(svgElement("path", { class: kind, d }));
  const flux = curve(plot.flux);
  draw("error", bandPath(curve(plot.error), PLOT_SIZE * (1 - share(0, plot.fluxRange))));
  if (plot.line !== null) draw("line", `M${PLOT_SIZE * share(plot.line, plot.waveRange)} 0V${PLOT_SIZE}`);
  draw(flux.length > 100 ? "flux dense" : "flux", stepPath(flux));
  if (plot.fit !== null) {
    draw("fit", "M" + curve(plot.fit).map((y, i, all) => `${(i * PLOT_SIZE) / (all.length - 1)} ${y}`).join("L"));
  }
  const tick = (className, side, value, fraction) => {
    const label = element("span", { className }, String(value));
    label.style[side] = `${100 * fraction}%`;
    return label;
  };
  const ticks = [
    ...plot.waveTicks.map((wave) => tick("wave-tick", "left", wave, share(wave, plot.waveRange))),
    ...plot.fluxTicks.map((value) => tick("flux-tick", "top", value, 1 - share(value, plot.fluxRange))),
  ];
  const frame = element("div", { className: "frame" }, svg, ...ticks);
  return element("figure", {}, element("figcaption", {}, plot.caption), frame);
}

function scoresInWords(card) {
  return card.scores.map(([name, text]) => `${name} ${text}`).join(" · ");
}

/** Show a card. Unless it is `revealed`, nothing shows what the model thinks of it. */
function drawCard(card, revealed) {
  byId("detectid").textContent = card.id;
  byId("report").hidden = card.report === null;
  byId("report").href = card.report ?? "";
  byId("status").textContent = card.status;
  byId("status").classList.toggle("needs-care", card.needsCare);
  const concealed = !revealed && card.scores.length > 0;
  byId("scores").textContent = concealed ? "score hidden until your verdict" : scoresInWords(card);
  byId("scores").classList.toggle("hidden-score", concealed);
  byId("measurements").replaceChildren(
    ...card.measurements.map(([name, text]) => element("div", {}, element("dt", {}, name), element("dd", {}, text))),
  );
  drawTiles(card.tiles.filter((row) => revealed || row[0].palette !== "heat"));
  byId("plots").replaceChildren(...card.plots.map(plotFigure));
  byId("units").textContent = card.plots.length > 0 ? `wavelength in Å; flux in ${PAGE.fluxUnit}` : "";
}
