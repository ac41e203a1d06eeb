"use strict";
// The reviewers' work on this page, saved in the browser at each step.

/**
 * Values by a path of strings, apart from those of other pages.
 *
 * Each value has a key of its own in localStorage, so two tabs cannot overwrite each other's work. What
 * localStorage refuses (in Jupyter's sandbox, or when it is full) goes after the # of the tab's address,
 * which is sent to no server. That outlives a reload of a tab, but not of the page around a frame.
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
      if (this.takeStored(key, newValue)) onChangeElsewhere(key.slice(this.prefix.length));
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

  /** What this tab has set by `setForTab`; in a new tab, what any tab set last. */
  getForTab(path) {
    try {
      return JSON.parse(sessionStorage.getItem(this.prefix + Store.key(path))) ?? this.get(path);
    } catch {
      return this.get(path);
    }
  }

  setForTab(path, value) {
    this.set(path, value);
    try {
      sessionStorage.setItem(this.prefix + Store.key(path), JSON.stringify(value));
    } catch {
      // Where storage is refused, `set` has used the address, which is this tab's own.
    }
  }

  /** A reviewer's name may hold any character, but it is the only part that may, so keys cannot clash. */
  static key(path) {
    return path.join("/");
  }
}

/** Everybody who has worked on the page in this browser. Names that differ only in case are one reviewer's. */
class Reviewers {
  constructor(store) {
    this.store = store;
    /** By key, so that a reviewer who comes back can still undo. */
    this.opened = new Map();
  }

  get keys() {
    return this.store.get(["reviewers"]) ?? [];
  }

  get all() {
    return this.keys.map((key) => this.open(key));
  }

  open(key) {
    if (!this.opened.has(key)) this.opened.set(key, new Work(this.store, key));
    return this.opened.get(key);
  }

  /** The Work of the reviewer with this name, if there is one. */
  find(name) {
    const exact = this.all.find((work) => work.reviewer === name);
    return exact ?? this.all.find((work) => work.reviewer.toLowerCase() === name.toLowerCase());
  }

  findOrAdd(name) {
    const known = this.find(name);
    if (known) return known;
    let key = name;
    while (this.keys.includes(key)) key += "+"; // somebody began under this name, and corrected it
    this.store.set(["reviewers"], [...this.keys, key]);
    this.open(key).reviewer = name;
    return this.open(key);
  }
}

/** One reviewer's entries and place on the page, with undo. */
class Work {
  /** The work stays filed under `key`, the name with which it began. The key "" is nobody's. */
  constructor(store, key) {
    this.store = store;
    this.key = key;
    this.undoSteps = [];
  }

  get reviewer() {
    return this.store.get(["name", this.key]) ?? this.key;
  }

  set reviewer(name) {
    this.store.set(["name", this.key], name);
  }

  entry(id) {
    return this.store.get(["entry", this.key, id]) ?? {};
  }

  /** Whether a key of the Store is that of one of these entries. */
  owns(storeKey) {
    return storeKey.replace(/[^/]*$/, "") === Store.key(["entry", this.key, ""]);
  }

  isJudged(id) {
    return this.entry(id).verdict !== undefined;
  }

  /** Set some fields of an entry. A field that is undefined is removed. */
  update(id, fields) {
    this.store.set(["entry", this.key, id], { ...this.entry(id), ...fields });
  }

  /** Make [id, fields] changes as one step that can be undone. */
  change(changes) {
    if (changes.length === 0) return;
    const stamp = Math.random().toString(36).slice(2, 8); // tells this step from a later one with the same verdict
    const step = changes.map(([id, fields]) => {
      const after = { ...fields, stamp };
      const before = Object.fromEntries(Object.keys(after).map((name) => [name, this.entry(id)[name]]));
      return { id, before, after };
    });
    this.undoSteps.push(step);
    for (const { id, after } of step) this.update(id, after);
  }

  /** Take the last step back, except where it has been changed since. Returns the ids as {undone, kept}. */
  undo() {
    const ids = { undone: [], kept: [] };
    for (const { id, before, after } of this.undoSteps.pop() ?? []) {
      const isAsLeft = Object.entries(after).every(([name, value]) => this.entry(id)[name] === value);
      if (isAsLeft) this.update(id, before);
      ids[isAsLeft ? "undone" : "kept"].push(id);
    }
    return ids;
  }

  /** The id of the card at which the reviewer stands. */
  get place() {
    return this.store.getForTab(["place", this.key]);
  }

  set place(id) {
    this.store.setForTab(["place", this.key], id);
  }
}
