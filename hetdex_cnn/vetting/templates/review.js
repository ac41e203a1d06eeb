"use strict";
// The review itself: moving through the cards, verdicts, labels files, and the keys and buttons for them.

const IDS = PAGE.cards.map((card) => card.id);
/** The reviewer for whom the page was written, or "". */
const NAMED = oneLine(PAGE.reviewer ?? "");
const plural = (n, thing) => `${n} ${thing}${n === 1 ? "" : "s"}`;

/** Show a message until it is closed or a verdict is given. `action` is [the text of a button, what it does]. */
function say(text, { action, warning = false } = {}) {
  byId("message-text").textContent = text;
  byId("message").classList.toggle("warning", warning);
  byId("message").hidden = false;
  Object.assign(byId("message-action"), { hidden: !action, textContent: action?.[0], onclick: action?.[1] });
}

function closeMessage() {
  byId("message").hidden = true;
}

class Review {
  constructor() {
    /** Whether there is work that would go with the tab. */
    this.atRisk = false;
    this.store = new Store(PAGE.id, {
      onRefusal: () => {
        byId("no-storage").hidden = false;
        this.atRisk = true;
      },
      onChangeElsewhere: () => this.draw(),
    });
    this.inGallery = false;
    const reviewer = this.store.get(["reviewer", NAMED]) ?? NAMED;
    this.workAs(reviewer);
    if (!reviewer) this.askName();
  }

  get card() {
    return PAGE.cards[this.number];
  }

  isRevealed(card) {
    return PAGE.showScores || this.work.isJudged(card.id);
  }

  countJudged(work = this.work) {
    return IDS.filter((id) => work.isJudged(id)).length;
  }

  // Reviewers

  /** Take up a reviewer's work where it stopped. The name is empty until one has been given. */
  workAs(reviewer) {
    this.work = new Work(this.store, reviewer);
    if (reviewer) {
      this.store.set(["reviewer", NAMED], reviewer);
      this.store.set(["reviewers"], [...new Set([...(this.store.get(["reviewers"]) ?? []), reviewer])]);
    }
    byId("last").textContent = "";
    this.number = Math.max(IDS.indexOf(this.work.place), 0);
    this.setView(this.inGallery);
  }

  askName() {
    // The suggestion serves those who use only a mouse, and differs between them.
    byId("name").value = this.work.reviewer || `reviewer-${Math.random().toString(36).slice(2, 6)}`;
    const buttons = (this.store.get(["reviewers"]) ?? []).map((name) => {
      const onclick = () => {
        byId("name").value = name;
        this.takeName();
      };
      return element("button", { onclick }, `${name} (${plural(this.countJudged(new Work(this.store, name)), "verdict")})`);
    });
    byId("known-names").replaceChildren(...buttons);
    byId("name-dialog").showModal();
    byId("name").select();
  }

  takeName() {
    const name = oneLine(byId("name").value);
    if (!name) return byId("name").focus();
    if (name !== this.work.reviewer) this.workAs(name);
    byId("name-dialog").close();
  }

  // Moving and judging

  goTo(number) {
    this.number = number;
    this.work.place = this.card.id;
    this.draw();
  }

  step(steps) {
    const inside = Math.min(Math.max(this.number + steps, 0), IDS.length - 1);
    this.goTo(this.inGallery ? this.gallery.neighbour(steps) : inside);
  }

  /** Go to the next card without a verdict, round the end; or, if there is none, to the next card. */
  advance() {
    const later = IDS.map((_, i) => (this.number + 1 + i) % IDS.length);
    const open = later.find((number) => !this.work.isJudged(IDS[number]));
    if (open === undefined) this.step(1);
    else this.goTo(open);
  }

  judge(verdict) {
    const { card } = this;
    if (this.inGallery && !this.gallery.shown.includes(this.number)) return;
    this.work.change([[card.id, { verdict: verdict.code }]]);
    byId("last").textContent = [`${card.id}: ${verdict.name}`, scoresInWords(card)].filter(Boolean).join(" · ");
    closeMessage();
    if (this.inGallery) this.step(1);
    else this.advance();
    if (this.countJudged() === IDS.length) {
      say(`All ${plural(IDS.length, "candidate")} have a verdict.`, { action: ["Download the labels", () => this.download()] });
    }
  }

  clear() {
    if (this.work.isJudged(this.card.id)) this.work.change([[this.card.id, { verdict: undefined }]]);
    this.draw();
  }

  undo() {
    const ids = this.work.undo();
    if (ids.length === 0) return;
    byId("last").textContent = `Undone: ${ids.length === 1 ? ids[0] : plural(ids.length, "change")}`;
    closeMessage();
    this.goTo(ids.length === 1 ? IDS.indexOf(ids[0]) : this.number);
  }

  // Labels files

  labels() {
    return writeLabels(IDS, (id) => this.work.entry(id), this.work.reviewer);
  }

  download() {
    const name = `labels_${PAGE.name}_${this.work.reviewer}`.replace(/[^\p{L}\p{N}_-]+/gu, "-") + ".dat";
    const href = URL.createObjectURL(new Blob([this.labels()], { type: "application/octet-stream" }));
    element("a", { href, download: name }).click();
    this.atRisk = false;
    say(`${plural(this.countJudged(), "verdict")} sent to your downloads as ${name}.`, {
      action: ["No file? Copy the text", () => this.showText()],
    });
  }

  showText() {
    byId("help-dialog").close();
    byId("labels-text").value = this.labels();
    byId("text-dialog").showModal();
    byId("labels-text").select();
  }

  load(text, origin) {
    let file;
    try {
      file = readLabels(text);
    } catch (error) {
      if (!(error instanceof LabelsError)) throw error;
      return say(`${origin} cannot be loaded: ${error.message}. Nothing was changed.`, { warning: true });
    }
    const here = IDS.filter((id) => file.entries.has(id));
    if (here.length === file.entries.size && (file.page ?? PAGE.id) === PAGE.id) return this.merge(file, here);
    const shared = here.filter((id) => file.entries.get(id).verdict !== undefined);
    const offer = [`Take its ${plural(shared.length, "verdict")} on this page's candidates`, () => this.merge(file, shared)];
    say(`${origin} is from another page. Nothing was changed.`, { warning: true, action: shared.length > 0 ? offer : undefined });
  }

  /** Add a file's entries for some ids to its reviewer's work. What differs is replaced only on request. */
  merge(file, ids) {
    const sentences = [];
    if (file.reviewer && file.reviewer !== this.work.reviewer) {
      sentences.push(`You now work as ${file.reviewer}, whose file this is. The work of ${this.work.reviewer} is kept apart.`);
      this.workAs(file.reviewer);
    }
    const { work } = this;
    const changes = (wanted) =>
      ids
        .map((id) => [id, Object.entries(file.entries.get(id)).filter(([name, value]) => wanted(work.entry(id)[name], value))])
        .filter(([, fields]) => fields.length > 0)
        .map(([id, fields]) => [id, Object.fromEntries(fields)]);
    const judged = this.countJudged();
    work.change(changes((own) => own === undefined));
    sentences.unshift(`Loaded ${plural(this.countJudged() - judged, "new verdict")}.`);

    const differing = changes((own, theirs) => own !== theirs);
    const replace = () => {
      work.change(differing);
      say(`Took the file's word on ${plural(differing.length, "candidate")}.`);
      this.draw();
    };
    if (differing.length > 0) sentences.push(`On ${plural(differing.length, "candidate")} the file differs, and what was here is kept.`);
    say(sentences.join(" "), { action: differing.length > 0 ? ["Use the file's", replace] : undefined });
    if (work.isJudged(this.card.id)) this.advance();
    this.setView(this.inGallery);
  }

  // Drawing

  openCard(number) {
    this.number = number;
    this.setView(false);
  }

  setView(inGallery) {
    this.inGallery = inGallery;
    byId("card").hidden = inGallery;
    byId("gallery").hidden = !inGallery;
    byId("view-name").textContent = inGallery ? "Card" : "Gallery";
    if (inGallery) (this.gallery ??= new Gallery(this)).choose();
    else this.goTo(this.number);
  }

  draw() {
    const entry = this.work.entry(this.card.id);
    const verdict = verdictOf(entry);
    const judged = this.countJudged();
    Object.assign(byId("progress"), { max: IDS.length, value: judged });
    byId("count").textContent = `${judged} of ${IDS.length} judged`;
    byId("reviewer").textContent = this.work.reviewer || "Reviewer";
    byId("undo").disabled = this.work.undoSteps.length === 0;
    byId("comment").value = entry.comment ?? "";
    VERDICTS.forEach((one, i) => byId("verdicts").children[i].setAttribute("aria-pressed", one === verdict));
    if (this.inGallery) return this.gallery.draw();

    byId("place").textContent = `no. ${this.number + 1}`;
    byId("verdict").textContent = verdict?.name ?? "";
    byId("verdict").dataset.tone = verdict?.tone ?? "";
    byId("clear").hidden = !verdict;
    drawCard(this.card, this.isRevealed(this.card));
  }
}

function connectButtons(review) {
  const clicks = {
    reviewer: () => review.askName(),
    start: () => review.takeName(),
    view: () => review.setView(!review.inGallery),
    load: () => byId("file").click(),
    download: () => review.download(),
    help: () => byId("help-dialog").showModal(),
    previous: () => review.step(-1),
    next: () => review.step(1),
    undo: () => review.undo(),
    clear: () => review.clear(),
    "message-close": closeMessage,
    "as-text": () => review.showText(),
    "load-text": () => {
      byId("text-dialog").close();
      review.load(byId("labels-text").value, "This text");
    },
  };
  for (const [id, click] of Object.entries(clicks)) byId(id).onclick = click;
  VERDICTS.forEach((verdict, i) => (byId("verdicts").children[i].onclick = () => review.judge(verdict)));
  for (const button of document.querySelectorAll("dialog .close")) button.onclick = () => button.closest("dialog").close();

  // A button that kept the focus after the mouse had pressed it would be pressed again by Enter or Space.
  addEventListener("click", (event) => event.detail > 0 && event.target.closest("button")?.blur());
  byId("name-dialog").onclose = () => {
    if (!review.work.reviewer) review.askName();
    else document.activeElement.blur();
  };
  byId("comment").oninput = () => review.work.update(review.card.id, { comment: oneLine(byId("comment").value) || undefined });
  byId("file").onchange = async () => {
    const [file] = byId("file").files;
    if (!file) return;
    if (file.size > LARGEST_FILE) say(`${file.name} is too large to be a labels file. Nothing was changed.`, { warning: true });
    else review.load(await file.text(), file.name);
    byId("file").value = "";
  };
  addEventListener("beforeunload", (event) => {
    if (review.atRisk && review.countJudged() > 0) event.preventDefault();
  });
}

function connectKeys(review) {
  const press = (id) => () => byId(id).hidden || byId(id).click();
  const moves = {
    ARROWLEFT: () => review.step(-1),
    ARROWRIGHT: () => review.step(1),
    ARROWUP: () => review.step(-review.gallery.columns),
    ARROWDOWN: () => review.step(review.gallery.columns),
  };
  const actions = {
    ...Object.fromEntries(VERDICTS.map((verdict) => [verdict.key, () => review.judge(verdict)])),
    N: () => review.advance(),
    U: () => review.undo(),
    BACKSPACE: () => review.undo(),
    DELETE: () => review.clear(),
    C: () => byId("comment").focus(),
    T: () => review.showText(),
    V: press("view"),
    E: press("report"),
    D: press("download"),
    L: press("load"),
    R: press("reviewer"),
    "?": press("help"),
    ESCAPE: closeMessage,
  };

  /** What a key does now, if anything. */
  function actionOf(event) {
    // On a French keyboard the digits need Shift, so they are also known by their place.
    const key = /^Digit[1-5]$/.test(event.code) ? event.code.slice(-1) : event.key.toUpperCase();
    if (event.target === byId("name") && key === "ENTER") return () => review.takeName();
    if (document.querySelector("dialog[open]")) return undefined;
    if (event.target === byId("comment")) {
      return ["ENTER", "ESCAPE"].includes(key) ? () => (event.target.blur(), review.draw()) : undefined;
    }
    if (event.ctrlKey || event.metaKey || event.altKey) return key === "Z" && !event.shiftKey ? actions.U : undefined;
    if (key in moves) return review.inGallery || /LEFT|RIGHT/.test(key) ? moves[key] : undefined;
    if (key === "ENTER" && review.inGallery && event.target === document.body) return press("view");
    return event.repeat ? undefined : actions[key]; // a key that is held down judges one card only
  }

  addEventListener("keydown", (event) => {
    const action = event.isComposing ? undefined : actionOf(event);
    if (!action) return;
    event.preventDefault();
    action();
  });
}

function start() {
  byId("no-script").remove();
  for (const { key, name, tone } of VERDICTS) {
    const button = element("button", {}, element("kbd", {}, key), ` ${name}`);
    button.dataset.tone = tone;
    byId("verdicts").append(button);
  }
  const review = new Review();
  connectButtons(review);
  connectKeys(review);
}

start();
