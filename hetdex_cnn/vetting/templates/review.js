"use strict";
// The review itself: reviewers, moving through the cards, verdicts and labels files.
//
// A verdict is given only to a candidate on the screen, by a known reviewer (`mayEdit`), and is replaced only
// on purpose: the page asks first, and withdraws its question when the reviewer or the verdicts change.

const IDS = PAGE.cards.map((card) => card.id);
/** The reviewer for whom the page was written, or "". */
const NAMED = oneLine(PAGE.reviewer ?? "");
const IS_FRAMED = window.top !== window;
/** No browser tells a page whether a download began. Sandboxes forbid them, and Jupyter always uses one. */
const MAY_BLOCK_DOWNLOADS = IS_FRAMED || (window.origin === "null" && location.protocol !== "file:");
const plural = (n, thing) => `${n} ${thing}${n === 1 ? "" : "s"}`;

/** Show a message until it is closed or a verdict changes. `action` is [the text of a button, what it does]. */
function say(text, { action, warning = false } = {}) {
  byId("message-text").textContent = text;
  byId("message").classList.toggle("warning", warning);
  byId("message").hidden = false;
  Object.assign(byId("message-action"), { hidden: !action, textContent: action?.[0], onclick: action?.[1] });
}

function closeMessage() {
  byId("message").hidden = true;
  byId("message-action").onclick = null;
}

class Review {
  constructor() {
    /** Whether there is work that would go with the tab. */
    this.atRisk = false;
    /** While the page asks whether to replace the current card's verdict: what does so. */
    this.replace = undefined;
    this.store = new Store(PAGE.id, {
      onRefusal: () => {
        byId(IS_FRAMED ? "no-storage-in-frame" : "no-storage").hidden = false;
        this.atRisk = true;
      },
      onChangeElsewhere: (key) => this.followOtherTab(key),
    });
    this.reviewers = new Reviewers(this.store);
    this.gallery = new Gallery(this);
    this.inGallery = this.store.getForTab(["inGallery"]) ?? false;
    const key = this.store.getForTab(["reviewer", NAMED]);
    if (this.reviewers.keys.includes(key)) this.workAs(this.reviewers.open(key));
    else this.workAs(NAMED ? this.reviewers.findOrAdd(NAMED) : this.reviewers.open(""));
    if (!this.work.reviewer) this.askName();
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

  /** Put what has just happened in the footer, and withdraw whatever was said or offered before it. */
  note(text) {
    byId("last").textContent = text;
    this.dismiss();
  }

  dismiss() {
    this.replace = undefined;
    closeMessage();
  }

  // Reviewers and tabs

  /** Take up a reviewer's work where it stopped. */
  workAs(work) {
    this.work = work;
    if (work.key) this.store.setForTab(["reviewer", NAMED], work.key);
    this.note("");
    this.number = Math.max(IDS.indexOf(work.place), 0);
    this.setView(this.inGallery);
  }

  askName() {
    const { reviewer } = this.work;
    // The suggestion serves those who use only a mouse, and differs between them.
    byId("name").value = reviewer || `reviewer-${Math.random().toString(36).slice(2, 6)}`;
    const buttons = this.reviewers.all.map((work) => {
      const onclick = () => {
        byId("name").value = work.reviewer;
        this.takeName();
      };
      return element("button", { onclick }, `${work.reviewer} (${plural(this.countJudged(work), "verdict")})`);
    });
    byId("known-names").replaceChildren(...buttons);
    Object.assign(byId("rename"), { hidden: !reviewer, title: `Keep the work of ${reviewer}, under this name` });
    byId("name-taken").hidden = true;
    byId("name-dialog").showModal();
    byId("name").select();
  }

  takeName() {
    const name = oneLine(byId("name").value);
    if (!name) return byId("name").focus();
    const work = this.reviewers.findOrAdd(name);
    if (work !== this.work) this.workAs(work);
    byId("name-dialog").close();
  }

  correctName() {
    const name = oneLine(byId("name").value);
    const isTaken = (this.reviewers.find(name) ?? this.work) !== this.work;
    byId("name-taken").hidden = !isTaken;
    if (!name || isTaken) return byId("name").focus();
    this.note(`${this.work.reviewer} is now ${name}`);
    this.work.reviewer = name;
    byId("name-dialog").close();
    this.draw();
  }

  /** Show what another tab has stored under `key`, and leave a card that it has just judged. */
  followOtherTab(key) {
    if (key.startsWith("name/")) this.draw();
    if (!this.work.owns(key)) return;
    this.note("");
    const isOvertaken = !this.drawnAsJudged && this.work.isJudged(this.card.id);
    const isTyping = document.activeElement === byId("comment");
    if (isOvertaken && !this.inGallery && !isTyping) this.advance();
    else this.draw();
  }

  // Moving and judging

  goTo(number) {
    if (this.replace) this.dismiss();
    this.number = number;
    this.work.place = this.card.id;
    this.draw();
  }

  step(steps) {
    const inside = Math.min(Math.max(this.number + steps, 0), IDS.length - 1);
    this.goTo(this.inGallery ? this.gallery.neighbour(steps) : inside);
  }

  /** Go to the next card without a verdict, round the end, if there is one. */
  advance() {
    const later = IDS.map((_, i) => (this.number + 1 + i) % IDS.length);
    const isOpen = (number) => !this.work.isJudged(IDS[number]) && this.isShown(number);
    this.goTo(later.find(isOpen) ?? this.number);
  }

  isShown(number) {
    return !this.inGallery || this.gallery.shown.includes(number);
  }

  /** Whether the current card's entry may change now. A thumbnail that was scrolled away is brought back instead. */
  mayEdit() {
    if (!this.work.reviewer || !this.isShown(this.number)) return false;
    if (!this.inGallery || this.gallery.isCurrentInSight) return true;
    this.dismiss();
    say(`${this.card.id} was out of sight, so nothing was changed. Here it is.`, { warning: true });
    this.gallery.scrollToCurrent();
    return false;
  }

  judge(verdict) {
    if (!this.mayEdit()) return;
    const earlier = verdictOf(this.work.entry(this.card.id));
    if (!earlier) return this.give(verdict);
    const has = `${this.card.id} already has the verdict “${earlier.name}”.`;
    this.dismiss();
    if (earlier !== verdict) this.replace = () => this.mayEdit() && this.give(verdict);
    say(has, this.replace && { warning: true, action: [`Replace it with “${verdict.name}” (Enter)`, this.replace] });
    this.draw(); // the message may have pushed the thumbnail out of sight
  }

  give(verdict) {
    const { card } = this;
    this.work.change([[card.id, { verdict: verdict.code, pickedBy: undefined }]]);
    this.note([`${card.id}: ${verdict.name}`, scoresInWords(card)].filter(Boolean).join(" · "));
    if (this.countJudged() === IDS.length) {
      say(`All ${plural(IDS.length, "candidate")} have a verdict.`, { action: ["Download the labels", () => this.download()] });
    }
    if (this.inGallery) this.step(1);
    else this.advance();
  }

  clear() {
    if (!this.work.isJudged(this.card.id) || !this.mayEdit()) return;
    this.work.change([[this.card.id, { verdict: undefined, pickedBy: undefined }]]);
    this.note(`Cleared: ${this.card.id}`);
    this.draw();
  }

  comment(text) {
    if (this.mayEdit()) this.work.update(this.card.id, { comment: oneLine(text) || undefined });
    else this.draw();
  }

  undo() {
    if (this.work.undoSteps.length === 0) return;
    const { undone, kept } = this.work.undo();
    const named = (ids) => (ids.length === 1 ? ids[0] : plural(ids.length, "candidate"));
    this.note(undone.length > 0 ? `Undone: ${named(undone)}` : "");
    if (kept.length > 0) say(`Not undone for ${named(kept)}: changed since, as in another tab.`, { warning: true });
    const number = undone.length === 1 ? IDS.indexOf(undone[0]) : this.number;
    if (undone.length === 1 && !this.isShown(number)) this.openCard(number);
    else this.goTo(number);
  }

  // Labels files

  labels() {
    return writeLabels(IDS, (id) => this.work.entry(id), this.work.reviewer);
  }

  download() {
    const name = `labels_${PAGE.name}_${this.work.reviewer}`.replace(/[^\p{L}\p{N}_-]+/gu, "-") + ".dat";
    const href = URL.createObjectURL(new Blob([this.labels()], { type: "application/octet-stream" }));
    element("a", { href, download: name }).click();
    this.dismiss();
    if (MAY_BLOCK_DOWNLOADS) {
      say(`Downloads are usually blocked here, as in Jupyter. Unless ${name} has arrived, copy the text into a file.`, {
        warning: true,
        action: ["Show the text", () => this.showText()],
      });
      return this.showText();
    }
    this.atRisk = false;
    say(`Look in your downloads for ${name}, with ${plural(this.countJudged(), "verdict")}.`, {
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
    this.dismiss();
    let file;
    try {
      file = readLabels(text);
    } catch (error) {
      if (!(error instanceof LabelsError)) throw error;
      return say(`${origin} cannot be loaded: ${error.message}. Nothing was changed.`, { warning: true });
    }
    const here = IDS.filter((id) => file.entries.has(id));
    const isThisPage = here.length === file.entries.size && (file.page ?? PAGE.id) === PAGE.id;
    const isOwn = !file.reviewer || this.reviewers.find(file.reviewer) === this.work;
    if (isThisPage && isOwn) return this.merge(file, here);

    const judged = here.filter((id) => file.entries.get(id).verdict !== undefined);
    const ids = isThisPage ? here : judged;
    const verdicts = `its ${plural(judged.length, "verdict")}${isThisPage ? "" : " on this page's candidates"}`;
    const offer = isOwn
      ? [`Take ${verdicts}`, () => this.merge(file, ids)]
      : [`Keep ${verdicts} under that name`, () => this.keepForColleague(file, ids)];
    const facts = [];
    if (!isThisPage) facts.push("from another page");
    if (!isOwn) facts.push(`the work of ${file.reviewer}, and you are ${this.work.reviewer}`);
    say(`${origin} is ${facts.join("; it is ")}. Nothing was changed.`, {
      warning: true,
      action: judged.length > 0 ? offer : undefined,
    });
  }

  /** Add to some work what it lacks of a file's entries for some ids, and return a sentence on that. */
  fill(work, file, ids) {
    const judged = this.countJudged(work);
    work.change(changesFrom(file, ids, work, (own) => own === undefined));
    this.note("");
    return `Loaded ${plural(this.countJudged(work) - judged, "new verdict")}.`;
  }

  keepForColleague(file, ids) {
    const loaded = this.fill(this.reviewers.findOrAdd(file.reviewer), file, ids);
    say(`${loaded} You are still ${this.work.reviewer}; R changes to ${file.reviewer}.`);
  }

  /** Add the reviewer's own file to their work. What differs is replaced only on request. */
  merge(file, ids) {
    const { work } = this;
    const loaded = this.fill(work, file, ids);
    const differing = changesFrom(file, ids, work, (own, theirs) => own !== theirs);
    const candidates = plural(differing.length, "candidate");
    const replace = () => {
      work.change(differing);
      this.note("");
      say(`Took the file's word on ${candidates}.`, { action: ["Undo", () => this.undo()] });
      this.draw();
    };
    if (differing.length === 0) say(loaded);
    else say(`${loaded} On ${candidates} the file differs, and what was here is kept.`, { action: ["Use the file's", replace] });
    if (work.isJudged(this.card.id)) this.advance();
    this.setView(this.inGallery);
  }

  // Drawing

  openCard(number) {
    this.number = number;
    this.setView(false);
  }

  setView(inGallery) {
    if (this.inGallery) this.gallery.leave();
    this.inGallery = inGallery;
    this.store.setForTab(["inGallery"], inGallery);
    byId("card").hidden = inGallery;
    byId("gallery").hidden = !inGallery;
    byId("view-name").textContent = inGallery ? "Card" : "Gallery";
    if (inGallery) this.gallery.resume();
    else this.goTo(this.number);
  }

  draw() {
    const isShown = this.isShown(this.number);
    const entry = isShown ? this.work.entry(this.card.id) : {};
    const verdict = verdictOf(entry);
    this.drawnAsJudged = verdict !== undefined;
    const judged = this.countJudged();
    Object.assign(byId("progress"), { max: IDS.length, value: judged });
    byId("count").textContent = `${judged} of ${IDS.length} judged`;
    byId("reviewer").textContent = this.work.reviewer || "Reviewer";
    byId("undo").disabled = this.work.undoSteps.length === 0;
    byId("comment").value = entry.comment ?? "";
    for (const control of [byId("comment"), ...byId("verdicts").children]) control.disabled = !isShown;
    VERDICTS.forEach((one, i) => byId("verdicts").children[i].setAttribute("aria-pressed", one === verdict));
    if (this.inGallery) return this.gallery.draw();

    byId("place").textContent = `no. ${this.number + 1}`;
    byId("verdict").textContent = verdict?.name ?? "";
    byId("verdict").dataset.tone = verdict?.tone ?? "";
    byId("clear").hidden = !verdict;
    drawCard(this.card, this.isRevealed(this.card));
  }
}
