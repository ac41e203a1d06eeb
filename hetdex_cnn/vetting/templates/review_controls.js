"use strict";
// The buttons and keys of the review, and its start.

function connectButtons(review) {
  const clicks = {
    reviewer: () => review.askName(),
    start: () => review.takeName(),
    rename: () => review.correctName(),
    view: () => review.setView(!review.inGallery),
    load: () => byId("file").click(),
    download: () => review.download(),
    help: () => byId("help-dialog").showModal(),
    previous: () => review.step(-1),
    next: () => review.step(1),
    undo: () => review.undo(),
    clear: () => review.clear(),
    "message-close": () => review.dismiss(),
    "as-text": () => review.showText(),
    "load-text": () => {
      byId("text-dialog").close();
      review.load(byId("labels-text").value, "This text");
    },
  };
  for (const [id, click] of Object.entries(clicks)) byId(id).onclick = click;
  VERDICTS.forEach((verdict, i) => (byId("verdicts").children[i].onclick = () => review.judge(verdict)));
  for (const button of document.querySelectorAll("dialog .close")) button.onclick = () => button.closest("dialog").close();

  // The second click of a double click would act on whatever the first has brought up. Only moves may repeat.
  const dropSecondClick = (event) => {
    if (event.detail > 1 && !event.target.closest("#previous, #next, #sheets")) {
      event.stopPropagation();
      event.target.closest("button")?.blur();
    }
  };
  addEventListener("click", dropSecondClick, { capture: true });
  // A button that kept the focus after the mouse had pressed it would be pressed again by Enter or Space.
  addEventListener("click", (event) => event.detail > 0 && event.target.closest("button")?.blur());
  byId("name-dialog").onclose = () => {
    if (byId("name-dialog").open) return; // this event comes late, and a quick key may have opened it again
    if (!review.work.reviewer) review.askName();
    else document.activeElement.blur();
  };
  // In JupyterLab, Firefox hands the keys back to the page around the frame when a dialog closes.
  for (const dialog of document.querySelectorAll("dialog")) dialog.addEventListener("close", () => window.focus());
  byId("comment").oninput = () => review.comment(byId("comment").value);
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
    DELETE: () => review.clear(),
    BACKSPACE: () => review.clear(), // a Mac calls it delete
    C: () => byId("comment").focus(),
    T: () => review.showText(),
    V: press("view"),
    E: press("report"),
    D: press("download"),
    L: press("load"),
    R: press("reviewer"),
    "?": press("help"),
    ESCAPE: () => review.dismiss(),
  };

  /** Keys in the gallery's search box. The others are typed into it. */
  const inSearch = {
    ENTER: () => review.isShown(review.number) && review.openCard(review.number),
    ESCAPE: () => review.gallery.choose(),
    ARROWDOWN: () => byId("find").blur(),
  };

  function startSearch(digit) {
    byId("find").focus();
    byId("find").value = digit;
    review.gallery.select();
  }

  /** What a key does now, if anything. */
  function actionOf(event) {
    // On a French keyboard the digits need Shift, so they are also known by their place.
    const key = /^Digit[1-5]$/.test(event.code) ? event.code.slice(-1) : event.key.toUpperCase();
    if (key === "ENTER" && event.repeat && !event.target.matches("textarea")) return () => {}; // or it would press a button again
    if (event.target === byId("name") && key === "ENTER") return () => review.takeName();
    if (document.querySelector("dialog[open]")) return undefined;
    if (event.target === byId("comment")) {
      return ["ENTER", "ESCAPE"].includes(key) ? () => (event.target.blur(), review.draw()) : undefined;
    }
    if (event.target === byId("find") && review.inGallery) return inSearch[key];
    if (event.ctrlKey || event.metaKey || event.altKey) {
      return key === "Z" && !event.shiftKey && !event.repeat ? actions.U : undefined;
    }
    // An id begins like a verdict, so in the gallery a verdict's digit needs Shift.
    if (review.inGallery && /^\d$/.test(event.key)) return () => startSearch(event.key);
    if (key in moves) return review.inGallery || /LEFT|RIGHT/.test(key) ? moves[key] : undefined;
    if (key === "ENTER" && review.replace && event.target !== byId("message-close")) return review.replace;
    if (key === "ENTER" && review.inGallery && event.target === document.body) return inSearch.ENTER;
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
