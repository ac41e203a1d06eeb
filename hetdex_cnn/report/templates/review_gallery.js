"use strict";
// All the candidates as thumbnails, which can be filtered by verdict.

const FILTERS = [
  { name: "All", passes: () => true },
  { name: "No verdict", passes: (entry) => entry.verdict === undefined },
  ...VERDICTS.map(({ name, code }) => ({ name, passes: (entry) => entry.verdict === code })),
  { name: "With a comment", passes: (entry) => Boolean(entry.comment) },
];

/** Change an element's text only if it differs, which spares the browser a new layout of the gallery. */
function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

class Gallery {
  /** `review` is the Review that it shows. */
  constructor(review) {
    this.review = review;
    this.filter = FILTERS[0];
    /** The numbers of the cards that passed the filter when it was chosen. */
    this.shown = [];
    this.filterButtons = FILTERS.map((filter) => element("button", { onclick: () => this.choose(filter) }));
    byId("filters").append(...this.filterButtons);

    // A thumbnail is painted only when it nears the window.
    const painter = new IntersectionObserver(
      (sightings) => {
        for (const { target } of sightings.filter((sighting) => sighting.isIntersecting)) {
          const smoothedSum = PAGE.cards[target.value].tiles.flat()[1];
          if (smoothedSum) paintTile(target.firstChild, smoothedSum);
          painter.unobserve(target);
        }
      },
      { root: document.querySelector("main"), rootMargin: "400px" },
    );
    this.thumbnails = PAGE.cards.map((card, number) => {
      const properties = { value: number, tabIndex: -1, onclick: () => review.openCard(number) };
      const thumbnail = element("button", properties, element("canvas"), element("span"), element("span"));
      painter.observe(thumbnail);
      return thumbnail;
    });
  }

  /** Show the cards that pass a filter. They stay as verdicts change, so that nothing moves under the eye. */
  choose(filter = this.filter) {
    const { review } = this;
    this.filter = filter;
    this.shown = [...PAGE.cards.keys()].filter((number) => filter.passes(review.work.entry(PAGE.cards[number].id)));
    byId("thumbnails").replaceChildren(...this.shown.map((number) => this.thumbnails[number]));
    review.goTo(this.shown.includes(review.number) ? review.number : (this.shown[0] ?? review.number));
    this.thumbnails[review.number].focus();
  }

  get columns() {
    return getComputedStyle(byId("thumbnails")).gridTemplateColumns.split(" ").length;
  }

  /** The number of the card so many thumbnails on from the current one. */
  neighbour(steps) {
    return this.shown[this.shown.indexOf(this.review.number) + steps] ?? this.review.number;
  }

  draw() {
    const { review } = this;
    const entries = PAGE.cards.map((card) => review.work.entry(card.id));
    FILTERS.forEach((filter, i) => {
      setText(this.filterButtons[i], `${filter.name} ${entries.filter(filter.passes).length}`);
      this.filterButtons[i].setAttribute("aria-pressed", filter === this.filter);
    });
    for (const number of this.shown) {
      const [card, entry, thumbnail] = [PAGE.cards[number], entries[number], this.thumbnails[number]];
      const verdict = verdictOf(entry);
      const score = review.isRevealed(card) ? card.scores[0]?.join(" ") : undefined;
      setText(thumbnail.children[1], [card.id, score].filter(Boolean).join(" · "));
      setText(thumbnail.children[2], [verdict?.name, entry.comment].filter(Boolean).join(" · "));
      if (thumbnail.dataset.tone !== (verdict?.tone ?? "")) thumbnail.dataset.tone = verdict?.tone ?? "";
    }
    const hadFocus = byId("thumbnails").contains(document.activeElement);
    this.current?.removeAttribute("aria-current");
    this.current = this.thumbnails[review.number];
    this.current.setAttribute("aria-current", true);
    if (hadFocus) this.current.focus({ preventScroll: true });
    this.current.scrollIntoView({ block: "nearest" });
  }
}
