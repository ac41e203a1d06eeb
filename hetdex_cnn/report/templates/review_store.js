"use strict";
// The reviewers' work on this page, saved in the browser at each step.

/**
 * Values by a path of strings, apart from those of other pages.
 *
 * Each value has a key of its own in localStorage, so two tabs cannot overwrite each other's work. What
 * localStorage refuses (in JupyterHub's sandbox, or when it is full) goes into the tab's history entry,
 * which outlives a reload but not the tab.
 */
class Store {
  constructor(pageId, { onRefusal, onChangeElsewhere }) {
    this.prefix = `hetdex-cnn/${pageId}/`;
    this.onRefusal = onRefusal;
    this.values = new Map();
    try {
      for (const key of Object.keys(localStorage)) this.take(key, localStorage.getItem(key));
    } catch {
      onRefusal();
    }
    this.refused = history.state?.[this.prefix] ?? {};
    for (const [key, text] of Object.entries(this.refused)) {
      this.take(key, text);
      this.save(key, text);
    }
    addEventListener("storage", ({ key, newValue }) => {
      if (this.take(key, newValue)) onChangeElsewhere();
    });
  }

  /** Take in a stored value if it belongs to this page, and say whether it did. */
  take(key, text) {
    if (!key?.startsWith(this.prefix) || text === null) return false;
    this.values.set(key, JSON.parse(text));
    return true;
  }

  save(key, text) {
    try {
      localStorage.setItem(key, text);
      if (!(key in this.refused)) return;
      delete this.refused[key];
    } catch {
      this.refused[key] = text;
      this.onRefusal();
    }
    // Browsers limit how often the history may change, so the changes of one step go in together.
    clearTimeout(this.pending);
    this.pending = setTimeout(() => history.replaceState({ [this.prefix]: this.refused }, ""));
  }

  key(path) {
    return this.prefix + path.map(encodeURIComponent).join("/");
  }

  get(path) {
    return this.values.get(this.key(path));
  }

  set(path, value) {
    const [key, text] = [this.key(path), JSON.stringify(value)];
    this.take(key, text);
    this.save(key, text);
  }
}

/** One reviewer's entries and place on the page, with undo. */
class Work {
  constructor(store, reviewer) {
    this.store = store;
    this.reviewer = reviewer;
    this.undoSteps = [];
  }

  entry(id) {
    return this.store.get(["entry", this.reviewer, id]) ?? {};
  }

  isJudged(id) {
    return this.entry(id).verdict !== undefined;
  }

  /** Set some fields of an entry. A field that is undefined is removed. */
  update(id, fields) {
    this.store.set(["entry", this.reviewer, id], { ...this.entry(id), ...fields });
  }

  /** Make [id, fields] changes as one step that can be undone. */
  change(changes) {
    const before = (id, fields) => Object.fromEntries(Object.keys(fields).map((name) => [name, this.entry(id)[name]]));
    if (changes.length > 0) this.undoSteps.push(changes.map(([id, fields]) => [id, before(id, fields)]));
    for (const [id, fields] of changes) this.update(id, fields);
  }

  /** Take the last step back, and return the ids that it touched. */
  undo() {
    const step = this.undoSteps.pop() ?? [];
    for (const [id, fields] of step) this.update(id, fields);
    return step.map(([id]) => id);
  }

  /** The id of the card at which the reviewer stands. */
  get place() {
    return this.store.get(["place", this.reviewer]);
  }

  set place(id) {
    this.store.set(["place", this.reviewer], id);
  }
}
