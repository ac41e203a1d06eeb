"use strict";
// The guide: simulated examples, drawn as a card is. Their words come from examples.py.

function exampleTiles(tiles) {
  const grid = element("div", { className: "tiles" }, ...tiles.map(tileFigure));
  grid.style.setProperty("--line", linePlace(tiles[0]));
  return grid;
}

function exampleSection({ title, verdict, signs, sn, tiles, plot }) {
  const badge = element("span", { className: "badge" }, `verdict: ${verdict}`);
  const heading = element("h3", {}, title, badge, element("small", {}, `simulated, S/N ${sn}`));
  return element("section", {}, heading, element("p", {}, signs), exampleTiles(tiles), plotFigure(plot));
}

function showGuide() {
  byId("examples").replaceChildren(...PAGE.examples.map(exampleSection));
  byId("guide-dialog").showModal();
}

function startGuide() {
  const few = PAGE.examples.filter((example) => example.atAGlance);
  const sums = exampleTiles(few.map(({ title, tiles }) => ({ ...tiles[0], title })));
  const button = element("button", { onclick: showGuide }, "Simulated examples: ", element("br"), "see all kinds");
  byId("notices").append(element("aside", { id: "glance" }, sums, button));
  byId("show-guide").onclick = showGuide;
}

startGuide();
