"""`check`, and the vetting page: its making, its size, its opening and its answer to a key.

It also makes the manual's pictures of the card and of the page.
"""

import numpy as np

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import REPOSITORY, WORK, command, table
from tests.browser import Browser, wait_for

#: A task that is queued in a frame's callback runs once that frame is drawn.
_AFTER_FRAME = "(then) => requestAnimationFrame(() => setTimeout(then))"
_TIME_KEYS = f"""(window.delays = [], addEventListener("keydown", (event) =>
    ({_AFTER_FRAME})(() => delays.push(performance.now() - event.timeStamp)), true))"""
_KEYS = 100


def _key_delays(browser):
    """In milliseconds, for verdicts given one after another."""
    browser.evaluate("delays.length = 0")
    for given in range(1, _KEYS + 1):
        browser.press("ags"[given % 3])
        wait_for(lambda given=given: browser.evaluate("delays.length") == given)
    return browser.evaluate("delays")


def _page_row(name, n, *source):
    page = WORK / f"review{n}.html"
    made = command("review", *source, "-n", n, "-o", page, "--reviewer", "bench", "--overwrite", "-q")
    with Browser(WORK / "downloads") as browser:
        browser.open(page)
        opened = browser.driver.execute_async_script(
            f"({_AFTER_FRAME})(() => arguments[0](performance.now()))"
        )
        browser.evaluate(_TIME_KEYS)
        on_cards = _key_delays(browser)
        browser.click("Gallery")
        in_gallery = _key_delays(browser)
        assert browser.text("#count") == f"{2 * _KEYS} of {n} judged"
    delays = [f"{np.median(ms):.0f}, {max(ms):.0f}" for ms in (on_cards, in_gallery)]
    return [n, name, made.seconds, page.stat().st_size / 1e6, opened / 1000, *delays]


def pictures():
    survey, images = inputs.small_survey(), REPOSITORY / "docs/images"
    catalog = survey / "source_catalog.fits"
    clear_line = hetdex_cnn.check(
        catalog, where="(sn > 6.5) & (sn < 7.5) & (abs(continuum) < 0.2)", root=survey
    )
    best = max(clear_line, key=lambda card: np.nan_to_num(card.cnn_score))
    hetdex_cnn.plot(catalog, best.detectid, root=survey).savefig(images / "card.png", dpi=90)

    page = hetdex_cnn.review(
        catalog, WORK / "doubtful.html", root=survey, reviewer="reviewer", overwrite=True
    )
    with Browser(WORK / "downloads") as browser:
        browser.open(page.path)
        browser.press("3" * 42)
        browser.driver.save_screenshot(images / "review.png")


def main():
    pictures()
    survey, stored = inputs.small_survey(), inputs.simulation(3005, cutouts=6000)
    header = ["Candidates", "From", "Made, s", "MB", "Opens, s", "Key, ms: median, slowest", "In the gallery"]
    rows = [
        _page_row("shot files", 1000, survey / "source_catalog.fits", "--root", survey),
        _page_row("stored cutouts", 5000, stored / "cutouts.h5"),
    ]
    table("vetting", header, rows)

    ids = 3_000_000_000 + np.arange(20)
    checks = {
        "one id": [ids[7]],
        "20 ids": ids,
        "one id, and its picture": [ids[7], "-o", WORK / "cards", "--overwrite"],
    }
    best = [
        [name, min(command("check", *words, "--root", survey, "-q").seconds for _ in range(3))]
        for name, words in checks.items()
    ]
    table("check", ["`check`, as a command", "Seconds"], best)
