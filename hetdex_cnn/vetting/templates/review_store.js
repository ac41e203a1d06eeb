"use strict";
// The reviewers' work on this page, saved in the browser at each step.

/**
 * Values by a path of strings, apart from those of other pages.
 *
 * Each value has a key of its own in localStorage, so two tabs cannot overwrite each other's work. What
 * localStorage refuses (in Jupyter's sandbox, or when it is full) goes after the # of the tab's address,
 * which outlives a reload and is sent to no server.
 */
class Store {
  constructor(pageId, { onRefusal, onChangeElsewhere }) {
    this.prefix = `hetdex-cnn/${pageId}/`;
    this.onRefusal = onRefusal;
    /** By key without the prefix: every value, and the JSON of those that localStorage has refused. */
    this.values = new Map();
    this.refused = new URLSearchParams();
    try {
      for (const key of Object.keys(localStorage)) this.takeStored(key, localStorage.getItem(key));
    } catch {
      onRefusal();
    }
    if (location.hash.startsWith(`#${this.prefix}`)) {
      this.refused = new URLSearchParams(location.hash.slice(1 + this.prefix.length));
      for (const [key, json] of [...this.refused]) this.save(key, json);
    }
    addEventListener("storage", ({ key, newValue }) => {
      if (this.takeStored(key, newValue)) onChangeElsewhere();
    });
  }

  /** Take in a value of localStorage if it belongs to this page, and say whether it did. */
  takeStored(fullKey, json) {
    if (!fullKey?.startsWith(this.prefix) || json === null) return false;
    this.values.set(fullKey.slice(this.prefix.length), JSON.parse(json));
    return true;
  }

  save(key, json) {
    try {
      this.values.set(key, JSON.parse(json));
    } catch {
      return; // the end of an address that was cut short
    }
    try {
      localStorage.setItem(this.prefix + key, json);
      if (!this.refused.has(key)) return;
      this.refused.delete(key);
    } catch {
      this.refused.set(key, json);
      this.onRefusal();
    }
    // Browsers limit how often the address may change, so the changes of one step go in together.
    this.pending ??= Promise.resolve().then(() => {
      this.pending = undefined;
      history.replaceState(null, "", `${location.href.split("#")[0]}#${this.prefix}${this.refused}`);
    });
  }

  get(path) {
    return this.values.get(Store.key(path));
  }

  set(path, value) {
    this.save(Store.key(path), JSON.stringify(value));
  }

  /** A reviewer's name may hold any character, but it is the only part that may, so keys cannot clash. */
  static key(path) {
    return path.join("/");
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
