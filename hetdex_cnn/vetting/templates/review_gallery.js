"use strict";
// All the candidates as thumbnails, which can be filtered by verdict or searched by id.

const FILTERS = [
  { name: "All", passes: () => true },
  { name: "No verdict", passes: (entry) => entry.verdict === undefined },
  ...VERDICTS.map(({ name, code }) => ({ name, passes: (entry) => entry.verdict === code })),
  { name: "With a comment", passes: (entry) => Boolean(entry.comment) },
];

/** So many thumbnails are in the document at once, however many cards there are, to keep keys quick. */
const SHEET_SIZE = 120;

class Gallery {
  /** `review` is the Review that it shows. */
  constructor(review) {
    this.review = review;
    this.filter = FILTERS.find(({ name }) => name === review.store.getForTab(["filter"])) ?? FILTERS[0];
    /** How far it was scrolled when a card was last opened. */
    this.scrolled = 0;
    /** The numbers of the cards that passed the filter when it was chosen. */
    this.shown = [];
    this.filterButtons = FILTERS.map((filter) => element("button", { onclick: () => this.choose(filter) }));
    byId("find").after(...this.filterButtons);
    byId("find").oninput = () => this.select();
    byId("earlier").onclick = () => review.goTo(this.shown[this.first - SHEET_SIZE]);
    byId("later").onclick = () => review.goTo(this.shown[this.first + SHEET_SIZE]);
  }

  /** Take a filter, and end any search. */
  choose(filter = this.filter) {
    this.filter = filter;
    this.review.store.setForTab(["filter"], filter.name);
    byId("find").value = "";
    this.select();
    document.activeElement.blur();
  }

  get sought() {
    return byId("find").value.trim();
  }

  /**
   * Show the cards whose ids hold what is sought, or else those that pass the filter. They stay as verdicts
   * change, so that nothing moves under the eye. If the current card is not among them, the nearest becomes it.
   */
  select() {
    const { review, sought } = this;
    const passes = (id) => (sought ? id.includes(sought) : this.filter.passes(review.work.entry(id)));
    this.shown = [...IDS.keys()].filter((number) => passes(IDS[number]));
    this.first = undefined;
    review.goTo(this.shown.find((number) => number >= review.number) ?? this.shown.at(-1) ?? review.number);
  }

  leave() {
    this.scrolled = document.querySelector("main").scrollTop;
  }

  resume() {
    this.choose();
    document.querySelector("main").scrollTop = this.scrolled;
    this.scrollToCurrent();
  }

  /** The thumbnail of the current card; null if none is shown. */
  get current() {
    return byId("thumbnails").querySelector('[aria-current="true"]');
  }

  /** Whether the middle of that thumbnail is in sight, and not scrolled away or under a bar. */
  get isCurrentInSight() {
    if (!this.current) return false;
    const { x, y, width, height } = this.current.getBoundingClientRect();
    return this.current.contains(document.elementFromPoint(x + width / 2, y + height / 2));
  }

  scrollToCurrent() {
    this.current?.scrollIntoView({ block: "nearest" });
    if (!this.isCurrentInSight) this.current?.scrollIntoView({ block: "end" }); // the filters may take several rows
  }

  get columns() {
    return getComputedStyle(byId("thumbnails")).gridTemplateColumns.split(" ").length;
  }

  /** The number of the card so many thumbnails on from the current one. */
  neighbour(steps) {
    return this.shown[this.shown.indexOf(this.review.number) + steps] ?? this.review.number;
  }

  thumbnail(number) {
    const smoothedSum = PAGE.cards[number].tiles.flat()[1];
    const picture = smoothedSum ? paintTile(element("canvas"), smoothedSum) : element("canvas");
    const properties = { value: number, tabIndex: -1, onclick: () => this.review.openCard(number) };
    return element("button", properties, picture, element("span"), element("span"));
  }

  /** Put up the sheet that holds the current card, unless it is up. `first` is its start within `shown`. */
  turnToCurrent() {
    const first = SHEET_SIZE * Math.floor(Math.max(this.shown.indexOf(this.review.number), 0) / SHEET_SIZE);
    if (first === this.first) return;
    this.first = first;
    const numbers = this.shown.slice(first, first + SHEET_SIZE);
    byId("thumbnails").replaceChildren(...numbers.map((number) => this.thumbnail(number)));
    byId("sheets").hidden = this.shown.length <= SHEET_SIZE;
    byId("sheet").textContent = `${first + 1} to ${first + numbers.length}`;
    byId("earlier").disabled = first === 0;
    byId("later").disabled = first + SHEET_SIZE >= this.shown.length;
  }

  draw() {
    const { review } = this;
    const entries = PAGE.cards.map((card) => review.work.entry(card.id));
    FILTERS.forEach((filter, i) => {
      this.filterButtons[i].textContent = `${filter.name} ${entries.filter(filter.passes).length}`;
      this.filterButtons[i].setAttribute("aria-pressed", filter === this.filter && !this.sought);
    });
    byId("none-shown").hidden = this.shown.length > 0;
    byId("none-shown").textContent = this.sought ? `No id on this page holds ${this.sought}.` : "No candidate passes this filter.";
    this.turnToCurrent();
    for (const thumbnail of byId("thumbnails").children) {
      const number = Number(thumbnail.value);
      const card = PAGE.cards[number];
      const verdict = verdictOf(entries[number]);
      const score = review.isRevealed(card) ? card.scores[0]?.[1] : undefined;
      thumbnail.children[1].textContent = score ? `${card.id} · score ${score}` : card.id;
      thumbnail.children[2].textContent = [verdict?.name, entries[number].comment].filter(Boolean).join(" · ");
      thumbnail.dataset.tone = verdict?.tone ?? "";
      thumbnail.setAttribute("aria-current", number === review.number);
    }
    this.scrollToCurrent();
  }
}
