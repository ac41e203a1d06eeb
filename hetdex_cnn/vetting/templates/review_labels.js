"use strict";
// Labels files, in the layout of hetdex_api's elixer_widget_cls.py, with three further columns.
// An entry is what a reviewer has said of one candidate: {verdict, comment, z, counterpart}, each optional.
// A verdict that comes from a file also has `pickedBy`: how its candidate was picked where it was given.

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
    const { verdict = 0, comment = "", z = "-1.0", counterpart = "-1", pickedBy = PAGE.pickedBy } = entryOf(id);
    const texts = [oneLine(comment) || NO_COMMENT, reviewer].map(quoted);
    return [id, verdict, verdict === 0 ? 0 : 1, z, counterpart, ...texts, pickedBy, PAGE.id].join(" ");
  });
  return [LABELS_HEADER, ...rows, ""].join("\n");
}

/** A line's cells. They lie between spaces or, as a spreadsheet saves them, between `separator`s. */
function splitCells(line, separator) {
  const inQuotes = '"((?:[^"]|"")*)"';
  const cell = separator ? ` *(?:${inQuotes} *|([^${separator}]*))${separator}` : `${inQuotes}|(\\S+)`;
  const cells = (line + (separator ?? "")).matchAll(new RegExp(cell, "g"));
  return Array.from(cells, ([, text, bare]) => (bare ?? text.replaceAll('""', '"')).trim());
}

/** The rows below the header, each with its cells under the header's names. */
function readRows(text) {
  const lines = text.split(/\r\n?|\n/).filter((line) => !/^\s*#|^[\s,;]*$/.test(line));
  const headerAt = lines.findIndex((line) => /detectid/i.test(line) && /vis_class/i.test(line) && /flag/i.test(line));
  const separator = lines[headerAt]?.match(/[\t,;]/)?.[0];
  const names = splitCells(lines[headerAt] ?? "", separator).map((name) => name.toLowerCase());
  if (!["detectid", "vis_class", "flag"].every((name) => names.includes(name))) {
    throw new LabelsError("its header should name detectid, vis_class and flag");
  }
  return lines.slice(headerAt + 1).map((line, i) => {
    const cells = splitCells(line, separator);
    if (cells.length !== names.length) {
      throw new LabelsError(`row ${i + 1} has ${cells.length} values for ${names.length} columns`);
    }
    return Object.fromEntries(names.map((name, k) => [name, cells[k]]));
  });
}

/** The widget drops `picked_by`. Such a verdict is taken for this page's, but is never called random. */
function readPick(row) {
  if (/^[a-z]+$/i.test(row.picked_by ?? "")) return row.picked_by;
  return PAGE.pickedBy === "random" ? "unknown" : PAGE.pickedBy;
}

function readEntry(row) {
  if (!/^\d+$/.test(row.detectid)) throw new LabelsError(`${row.detectid} is not a detectid`);
  const entry = {};
  if (Number(row.flag) !== 0) {
    entry.verdict = Number(row.vis_class);
    if (!verdictOf(entry)) {
      throw new LabelsError(`${row.detectid} has the class ${row.vis_class}, which the current widget does not use`);
    }
    entry.pickedBy = readPick(row);
  }
  if (row.comments && row.comments !== NO_COMMENT) entry.comment = row.comments;
  // The page sets neither of these, but hands back what the widget has set.
  for (const name of ["z", "counterpart"]) {
    if (row[name] && Number(row[name]) > -1) entry[name] = row[name];
  }
  return entry;
}

/** {entries: a Map by id, reviewer, page}. The widget's own files name no reviewer and no page. */
function readLabels(text) {
  const rows = readRows(text);
  for (const name of ["reviewer", "page"]) {
    if (rows.some((row) => row[name] !== rows[0][name])) throw new LabelsError(`it mixes more than one ${name}`);
  }
  const entries = new Map(rows.map((row) => [row.detectid, readEntry(row)]));
  if (entries.size < rows.length) throw new LabelsError("it lists a candidate twice");
  return { entries, reviewer: oneLine(rows[0]?.reviewer ?? ""), page: rows[0]?.page };
}

/** The [id, fields] changes that take those of a file's values for which `wanted(own, theirs)` holds. */
function changesFrom(file, ids, work, wanted) {
  const changes = ids.map((id) => {
    const { pickedBy, ...theirs } = file.entries.get(id);
    const fields = Object.fromEntries(Object.entries(theirs).filter(([name, value]) => wanted(work.entry(id)[name], value)));
    return [id, "verdict" in fields ? { ...fields, pickedBy } : fields];
  });
  return changes.filter(([, fields]) => Object.keys(fields).length > 0);
}
