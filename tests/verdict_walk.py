"""A random walk over a vetting page in two tabs, held at each step against a plain model of the verdicts.

The model does not know how the page moves. It looks at the screen, as a reviewer does, for the candidate.
"""

import random
import shlex
from collections import defaultdict
from dataclasses import dataclass, field

from browser import wait_for
from selenium.webdriver import Keys

#: In the order of the buttons.
CLASSES = {"1": 1, "2": 2, "3": 3, "4": 4, "5": 5, "a": -1, "g": 11, "s": 12}
NAMES = ("Ada", "Bo")
_ON_SCREEN = """document
    .querySelector("#card:not([hidden]) #detectid, #gallery:not([hidden]) [aria-current=true] span")
    ?.textContent.split(" ")[0] ?? null"""


@dataclass(eq=False)
class Word:
    """What was said once of a candidate. Saying the same again makes another Word."""

    vis_class: int | None
    picked_by: str = "random"


@dataclass
class Tab:
    handle: str
    reviewer: str = "Ada"
    #: By reviewer, a list of steps, each {id: (the Word before, the Word after)}.
    undo: dict = field(default_factory=lambda: defaultdict(list))


class Walk:
    """``page`` holds a random sample, ``ids``, and was written for Ada."""

    def __init__(self, browser, page, ids, folder, seed):
        self.browser, self.ids, self.file = browser, ids, folder / "walk.dat"
        self.random = random.Random(seed)
        self.words = {name: {detectid: Word(None) for detectid in ids} for name in NAMES}
        browser.open(page)
        self.other = Tab(browser.tab)
        self.tab = Tab(browser.new_tab(page))

    def take(self, steps):
        """Take the steps in shuffled rounds, so that a short walk has every kind."""
        kinds = [self.press_verdict] * 4 + [self.change_tab, self.move, self.undo] * 2
        kinds += [self.double_click, self.clear, self.change_view, self.use_gallery]
        kinds += [self.reload, self.change_reviewer, self.load, self.load]
        taken = []
        while len(taken) < steps:
            for step in self.random.sample(kinds, len(kinds)):
                step()
                taken.append(step.__name__)
                assert self.shown() == self.expected(), taken
        self.reload()
        for name in NAMES:
            self.change_reviewer(name)
            assert self.shown() == self.expected()

    # The model

    def expected(self):
        words = self.words[self.tab.reviewer].items()
        return {
            (self.tab.reviewer, detectid, word.vis_class or 0, word.picked_by) for detectid, word in words
        }

    def shown(self):
        rows = map(shlex.split, self.browser.labels().splitlines()[1:])
        return {(row[6], row[0], int(row[1]), row[7]) for row in rows}

    def say(self, reviewer, words):
        if words:
            self.tab.undo[reviewer].append({key: (self.words[reviewer][key], words[key]) for key in words})
            self.words[reviewer].update(words)

    def class_of(self, detectid):
        return self.words[self.tab.reviewer][detectid].vis_class

    def judge(self, detectid, key):
        """A verdict counts at once on a candidate without one. Any other needs Enter."""
        if detectid is None or self.class_of(detectid) == CLASSES[key]:
            return
        if self.class_of(detectid) is not None:
            if self.random.random() < 0.5:
                return
            self.browser.press(Keys.ENTER)
        self.say(self.tab.reviewer, {detectid: Word(CLASSES[key])})

    # The steps

    def in_gallery(self):
        return self.browser.evaluate("!document.getElementById('gallery').hidden")

    def look(self):
        """The candidate on the screen, if any."""
        return self.browser.evaluate(_ON_SCREEN)

    def press_verdict(self):
        key, detectid = self.random.choice(list(CLASSES)), self.look()
        if self.in_gallery():
            self.browser.press_with_shift(key)
        else:
            self.browser.press(key)
        self.judge(detectid, key)

    def double_click(self):
        (number, key), detectid = self.random.choice(list(enumerate(CLASSES, 1))), self.look()
        self.browser.double_click(f"#verdicts button:nth-child({number})")
        self.judge(detectid, key)

    def clear(self):
        detectid = self.look()
        self.browser.press(self.random.choice([Keys.DELETE, Keys.BACKSPACE]))
        if detectid is not None and self.class_of(detectid) is not None:
            self.say(self.tab.reviewer, {detectid: Word(None)})

    def undo(self):
        self.browser.press("u")
        words, steps = self.words[self.tab.reviewer], self.tab.undo[self.tab.reviewer]
        for detectid, (before, after) in (steps.pop() if steps else {}).items():
            if words[detectid] is after:
                words[detectid] = before

    def move(self):
        """An Enter after a move answers no earlier question."""
        self.browser.press(self.random.choice([Keys.LEFT, Keys.RIGHT, "n"]), Keys.ENTER)

    def change_view(self):
        self.browser.press("v")

    def use_gallery(self):
        if not self.in_gallery():
            self.change_view()
        if self.random.random() < 0.5:
            self.browser.click(self.random.choice(["All ", "No verdict", "With a comment"]))
        else:
            detectid = self.random.choice(self.ids)
            self.browser.press(detectid, Keys.ENTER)
            assert self.browser.text("#detectid") == detectid

    def change_tab(self):
        self.tab, self.other = self.other, self.tab
        self.browser.turn_to(self.tab.handle)
        wait_for(lambda: self.shown() == self.expected())  # the other tab's news takes a moment

    def reload(self):
        self.browser.reload()
        self.tab.undo.clear()

    def change_reviewer(self, name=None):
        self.tab.reviewer = name or self.random.choice(NAMES)
        self.browser.press("r", self.tab.reviewer, Keys.ENTER)

    def load(self):
        """Somebody's file from a page of doubtful candidates. It fills gaps, and replaces only on request."""
        owner = self.random.choice(NAMES)
        file = {key: Word(self.random.choice([1, 5]), "doubtful") for key in self.random.sample(self.ids, 2)}
        rows = [f"{key} {word.vis_class} 1 {owner} doubtful p0" for key, word in file.items()]
        self.file.write_text("\n".join(["detectid vis_class flag reviewer picked_by page", *rows]))
        assert "Nothing was changed" in self.browser.load(self.file)
        self.browser.element("#message-action").click()
        own = self.words[owner]
        self.say(owner, {key: word for key, word in file.items() if own[key].vis_class is None})
        differing = {key: word for key, word in file.items() if own[key].vis_class != word.vis_class}
        if differing and owner == self.tab.reviewer and self.random.random() < 0.5:
            self.browser.click("Use the file's")
            self.say(owner, differing)
