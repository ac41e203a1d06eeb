"use strict";
// Labels files, in the layout of hetdex_api's elixer_widget_cls.py, with three further columns.
// An entry is what a reviewer has said of one candidate: {verdict, comment, z, counterpart}, each optional.

/** The widget's classes, in the order of the buttons. */
const VERDICTS = [
  { code: 1, key: "1", name: "Noise", tone: "false" },
  { code: 2, key: "2", name: "Likely noise", tone: "likely-false" },
  { code: 3, key: "3", name: "Maybe", tone: "unsure" },
  { code: 4, key: "4", name: "Likely real", tone: "likely-real" },
  { code: 5, key: "5", name: "Certain", tone: "real" },
  { code: -1, key: "A", name: "Artifact", tone: "false" },
  { code: 11, key: "G", name: "Nearby galaxy", tone: "likely-real" },
  { code: 12, key: "S", name: "Star or meteor", tone: "likely-real" },
];
const verdictOf = (entry) => VERDICTS.find((verdict) => verdict.code === entry.verdict);

const LABELS_HEADER = "detectid vis_class flag z counterpart comments reviewer picked_by page";
const NO_COMMENT = "?";
/** In bytes: far more than the largest page with the longest comments gives. */
const LARGEST_FILE = 50e6;

/** A labels file that cannot be used. The message is for the reviewer. */
class LabelsError extends Error {}

function oneLine(text) {
  return text.replace(/[\p{Cc}\p{Zl}\p{Zp}]+/gu, " ").trim();
}

/** Text as one cell. A leading space keeps a spreadsheet from running it as a formula. */
function quoted(text) {
  return `"${oneLine(text).replace(/^[=+\-@]/, " $&").replaceAll('"', '""')}"`;
}

/** The file's text, with a row for every candidate. Ids rise, as the widget needs to step through them. */
function writeLabels(ids, entryOf, reviewer) {
  const rising = [...ids].sort((a, b) => (BigInt(a) < BigInt(b) ? -1 : 1));
  const rows = rising.map((id) => {
    const { verdict = 0, comment = "", z = "-1.0", counterpart = "-1" } = entryOf(id);
    const texts = [oneLine(comment) || NO_COMMENT, reviewer].map(quoted);
    return [id, verdict, verdict === 0 ? 0 : 1, z, counterpart, ...texts, PAGE.pickedBy, PAGE.id].join(" ");
  });
  return [LABELS_HEADER, ...rows, ""].join("\n");
}

function splitCells(line) {
  const cells = line.matchAll(/"((?:[^"]|"")*)"|(\S+)/g);
  return Array.from(cells, ([, inQuotes, bare]) => bare ?? inQuotes.replaceAll('""', '"').trim());
}

function readEntry(row) {
  const entry = {};
  if (Number(row.flag) !== 0) {
    entry.verdict = Number(row.vis_class);
    if (!verdictOf(entry)) {
      throw new LabelsError(`${row.detectid} has the class ${row.vis_class}, which the current widget does not use`);
    }
  }
  if (row.comments && row.comments !== NO_COMMENT) entry.comment = row.comments;
  // The page sets neither of these, but hands back what the widget has set.
  for (const name of ["z", "counterpart"]) {
    if (Number.isFinite(parseFloat(row[name])) && Number(row[name]) > -1) entry[name] = row[name];
  }
  return entry;
}

/** {entries: a Map by id, reviewer, page}. The widget's own files name no reviewer and no page. */
function readLabels(text) {
  const lines = text.split(/\r\n?|\n/).filter((line) => !/^\s*(#|$)/.test(line));
  const [names = [], ...cells] = lines.map(splitCells);
  if (!["detectid", "vis_class", "flag"].every((name) => names.includes(name))) {
    throw new LabelsError("its first line should name detectid, vis_class and flag, with spaces between them");
  }
  const rows = cells.map((row, i) => {
    if (row.length !== names.length) {
      throw new LabelsError(`row ${i + 1} has ${row.length} values for ${names.length} columns`);
    }
    return Object.fromEntries(names.map((name, k) => [name, row[k]]));
  });
  for (const name of ["reviewer", "page"]) {
    if (rows.some((row) => row[name] !== rows[0][name])) throw new LabelsError(`it mixes more than one ${name}`);
  }
  const entries = new Map(rows.map((row) => [row.detectid, readEntry(row)]));
  if (entries.size < rows.length) throw new LabelsError("it lists a candidate twice");
  return { entries, reviewer: rows[0]?.reviewer, page: rows[0]?.page };
}
