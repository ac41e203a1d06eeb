"""The vetting page in a real browser."""

import functools
import http.server
import json
import re
import shlex
import threading
from pathlib import Path

import numpy as np
import pytest
from astropy.io import ascii
from astropy.table import Table
from browser import SMALL_LAPTOP, wait_for
from selenium.webdriver import Keys
from verdict_walk import Walk

import hetdex_cnn

WIDGET_COLUMNS = ["detectid", "vis_class", "flag", "z", "counterpart", "comments"]


@pytest.fixture
def browser(chromium):
    chromium.resize(*SMALL_LAPTOP)
    yield chromium
    chromium.close_other_tabs()
    assert chromium.errors() == []


@pytest.fixture
def make_page(original, tmp_path, request):
    """Pages are named after their test, which keeps their saved work apart."""

    def make(name="", source=original, **options):
        path = tmp_path / f"{request.node.name}{name}.html"
        page = hetdex_cnn.review(source, path, **{"n": 10, "pick": "random", "jobs": 1, **options})
        return page, [str(card.detectid) for card in page.cards]

    return make


def verdicts(file):
    """As the ELiXer widget reads a file."""
    return {
        str(row["detectid"]): row["vis_class"] for row in ascii.read(file, encoding="utf-8") if row["flag"]
    }


def test_by_keyboard_alone_with_the_score_hidden_until_the_verdict(browser, make_page, tmp_path):
    page, ids = make_page(maps=True)
    score = f"{page.cards[0].cnn_score:.3f}"
    browser.open(page.path)
    browser.press("Ada 1", Keys.ENTER)  # digits in the name are no verdicts
    assert browser.text("#detectid") == ids[0] and browser.text("#count") == "0 of 10 judged"
    assert not re.search(r"score 0\.|Grad-CAM", browser.text("body"))
    assert browser.element("#report").get_attribute("href").endswith(f"/elixer/30000/{ids[0]}.jpg")

    browser.press("5")
    assert browser.text("#detectid") == ids[1] and score in browser.text("#last")
    browser.press(Keys.LEFT)
    assert browser.text("#scores").startswith(f"score {score} · probability") and "Grad-CAM" in browser.text(
        "#tiles"
    )
    browser.press("n", "c", "a 4 in a comment", Keys.ENTER, "1", "234ags", "3", "u")
    assert browser.text("#detectid") == ids[8] and "hidden" in browser.text("#scores")
    browser.press(Keys.LEFT, Keys.LEFT, Keys.LEFT, Keys.DELETE, "u")

    file = browser.download(tmp_path / "ada.dat")
    labels = ascii.read(file)
    assert labels.colnames == [*WIDGET_COLUMNS, "reviewer", "picked_by", "page"]
    assert labels["detectid"].tolist() == sorted(map(int, ids))
    assert verdicts(file) == dict(zip(ids, [5, 1, 2, 3, 4, -1, 11, 12], strict=False))
    assert dict(labels[labels["comments"] != "?"].iterrows("detectid", "comments")) == {
        int(ids[1]): "a 4 in a comment"
    }
    assert set(labels.iterrows("z", "counterpart", "reviewer", "picked_by")) == {(-1, -1, "Ada 1", "random")}
    assert labels["vis_class"][labels["flag"] == 0].tolist() == [0, 0]


def test_by_mouse_alone_and_in_the_gallery(browser, make_page, tmp_path):
    page, ids = make_page(n=4)
    browser.open(page.path)
    for words in ("Start", "Artifact", "Certain", "Maybe", "Undo", "→", "Likely noise", "Gallery"):
        browser.click(words)
    assert browser.text("#thumbnails").count("score") == 3
    browser.click("No verdict 1")
    assert browser.text("#thumbnails").split() == [ids[2]]
    browser.click(ids[2])
    browser.click("Likely real")
    browser.click("Download the labels")
    assert verdicts(browser.take_download(tmp_path / "labels.dat")) == dict(
        zip(ids, [-1, 5, 4, 2], strict=True)
    )


def test_the_tutorial_leads_from_verdicts_to_a_tuned_model(browser, run, survey, tmp_path, monkeypatch):
    """Its own commands, with two reviewers who know the truth. One of them slips on every tenth card."""
    monkeypatch.chdir(tmp_path)
    Path("demo").symlink_to(survey)
    manual = (Path(__file__).parents[1] / "docs/vetting.md").read_text()
    tutorial = manual[manual.index("## From verdicts") : manual.index("## Picking")].replace("\\\n", "")
    review, label, train, check = (
        shlex.split(line)[1:] for line in re.findall("^hetdex-cnn .*", tutorial, re.M)
    )
    run(*review, "-j", 1)
    truth = dict(Table.read(survey / "truth.fits").iterrows("detectid", "label"))
    browser.open(Path("doubtful.html"))
    ids = np.array(browser.evaluate("IDS"), np.int64)
    real = np.array([truth[detectid] == 1 for detectid in ids])
    slips = np.arange(len(ids)) % 10 == 0
    for name, says_real in (("ada", real), ("bo", real ^ slips)):
        browser.press(name, Keys.ENTER)
        keys = np.where(says_real, "5", "1").tolist()  # sent in one go, which spares a frame for each
        browser.evaluate(
            "arguments[0].map((key) => dispatchEvent(new KeyboardEvent('keydown', {key})))", keys
        )
        browser.click("Download the labels")
        browser.take_download(tmp_path)
        browser.press("r")

    assert "ada and bo agree on 90%" in run(*label).err
    labels = Table.read("vetted.fits")
    assert dict(labels.iterrows("detectid", "label")) == dict(zip(ids[~slips], real[~slips], strict=True))
    said = run(*train, "-j", 1).err
    assert "starting model" in said and "were picked as doubtful" in said
    assert "model tuned" in run(*check).err
    refused = run("calibrate", *train[1:6], "--model", "synthetic", "-o", "calibrated", status=1)
    assert "picked as doubtful" in refused.err


def test_a_key_that_is_held_or_part_of_a_shortcut_gives_no_verdict(browser, make_page):
    browser.open(make_page(reviewer="Ada")[0].path)
    for key in ({"repeat": True}, {"ctrlKey": True}, {"metaKey": True}, {"key": "&", "code": "Digit1"}):
        browser.evaluate("dispatchEvent(new KeyboardEvent('keydown', {key: '1', ...arguments[0]}))", key)
    assert browser.text("#count") == "1 of 10 judged"  # the last, a French keyboard's 1


def test_a_reload_resumes_and_reviewers_pages_and_tabs_keep_their_own(browser, make_page, tmp_path):
    (page, ids), (other, same_ids) = make_page(), make_page("-other")
    assert same_ids == ids
    browser.open(page.path)
    browser.press("Ada", Keys.ENTER, "55c", "unfinished")
    browser.reload()
    assert browser.text("#detectid") == ids[2] and browser.text("#count") == "2 of 10 judged"
    assert browser.element("#comment").get_attribute("value") == "unfinished"
    browser.press("r", "Bo", Keys.ENTER, "1")
    assert verdicts(browser.download(tmp_path / "bo.dat")) == {ids[0]: 1}
    browser.open(other.path)
    browser.press("Ada", Keys.ENTER)
    assert browser.text("#count") == "0 of 10 judged"

    browser.open(page.path)
    browser.press("r")
    browser.click("Ada (2 verdicts)")
    first_tab = browser.driver.current_window_handle
    browser.driver.switch_to.new_window("tab")
    browser.open(page.path)
    browser.press(Keys.RIGHT, "2")
    browser.driver.close()
    browser.driver.switch_to.window(first_tab)
    wait_for(lambda: browser.text("#count") == "3 of 10 judged")
    browser.press("4")
    assert verdicts(browser.download(tmp_path / "ada.dat")) == dict(zip(ids, [5, 5, 4, 2], strict=False))


def test_a_random_walk_loses_no_verdict(browser, make_page, tmp_path):
    page, ids = make_page(n=5, reviewer="Ada")
    Walk(browser, page.path, ids, tmp_path, seed=0).take(54)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_long_random_walk_loses_no_verdict(browser, make_page, tmp_path, seed):
    page, ids = make_page(n=6, reviewer="Ada")
    Walk(browser, page.path, ids, tmp_path, seed).take(300)


def test_an_idle_tab_moves_on_and_cannot_undo_the_others_verdict(browser, make_page):
    page, ids = make_page(n=4, reviewer="Ada")
    browser.open(page.path)
    browser.press("5")
    first = browser.tab
    browser.new_tab(page.path)
    browser.press("1", Keys.LEFT, Keys.LEFT, Keys.BACKSPACE)
    assert browser.text("#last") == f"Cleared: {ids[0]}"
    browser.press("5r", "Bo", Keys.ENTER)
    browser.turn_to(first)
    wait_for(lambda: browser.text("#detectid") == ids[2] and browser.text("#count") == "2 of 4 judged")
    browser.press("u")
    assert "Not undone" in browser.text("#message")
    browser.reload()
    browser.press("4312")  # two more than there are cards
    assert browser.text("#reviewer") == "Ada"
    assert verdicts(browser.labels()) == dict(zip(ids, [5, 1, 4, 3], strict=True))


def test_a_colleagues_file_stays_theirs_and_a_name_can_be_corrected(browser, make_page, tmp_path):
    page, ids = make_page(n=4, reviewer="Adda")
    browser.open(page.path)
    browser.press("5")
    (tmp_path / "bo.dat").write_text(f"detectid vis_class flag reviewer\n{ids[0]} 1 1 Bo\n")
    (tmp_path / "own.dat").write_text(f"detectid vis_class flag reviewer\n{ids[0]} 2 1 ADDA\n")
    assert "the work of Bo, and you are Adda" in browser.load(tmp_path / "bo.dat")
    browser.click("Keep its 1 verdict")
    assert "differs" in browser.load(tmp_path / "own.dat")
    browser.press("r", "bo", Keys.ENTER)
    assert browser.text("#notices") == "" and verdicts(browser.labels()) == {ids[0]: 1}

    browser.press("r", "Adda", Keys.ENTER, "r", "Bo")
    browser.click("Correct my name")
    assert "Another reviewer" in browser.text("#name-dialog")
    browser.press(Keys.BACKSPACE * 2, "Ada")
    browser.click("Correct my name")
    browser.reload()
    assert verdicts(browser.labels()) == {ids[0]: 5} and set(ascii.read(browser.labels())["reviewer"]) == {
        "Ada"
    }
    browser.press("r", "Adda", Keys.ENTER)
    assert verdicts(browser.labels()) == {}


def test_work_saved_by_the_first_release_is_taken_up(browser, make_page):
    page, ids = make_page(n=4)
    browser.open(page.path)
    saved = {
        "reviewer/": "Ada",
        "reviewers": ["ada", "Ada"],
        "place/Ada": ids[2],
        f"entry/Ada/{ids[0]}": {"verdict": 5, "comment": "clean"},
        f"entry/ada/{ids[0]}": {"verdict": 1},
    }
    browser.evaluate(
        "arguments[0].map(([key, json]) => localStorage.setItem(`hetdex-cnn/${PAGE.id}/${key}`, json))",
        [(key, json.dumps(value)) for key, value in saved.items()],
    )
    browser.reload()
    browser.press("4")
    assert verdicts(browser.labels()) == {ids[0]: 5, ids[2]: 4} and '"clean" "Ada" random' in browser.labels()
    browser.press("r", "ada", Keys.ENTER)
    assert verdicts(browser.labels()) == {ids[0]: 1}


def test_the_gallery_finds_an_id_keeps_its_place_and_judges_nothing_unseen(browser, make_page):
    page, ids = make_page(n=40, reviewer="Ada")
    browser.resize(500, 600)
    browser.open(page.path)
    browser.press("v", "999999")
    assert "No id on this page holds 999999" in browser.text("#gallery")
    browser.press(Keys.ESCAPE)
    browser.click("No verdict")
    browser.press(ids[30], Keys.ENTER)
    assert browser.text("#detectid") == ids[30] and verdicts(browser.labels()) == {}
    browser.press("5", Keys.LEFT, "v")
    current = '#thumbnails [aria-current="true"]'
    assert browser.text(current) == ids[31]

    scrolled = browser.evaluate("document.querySelector('main').scrollTop += 60")
    browser.press("vv")
    assert browser.evaluate("document.querySelector('main').scrollTop") == scrolled
    browser.reload()
    assert (
        browser.text(current) == ids[31] and browser.text('#filters [aria-pressed="true"]') == "No verdict 39"
    )
    browser.evaluate("document.querySelector('main').scrollTop = 0")
    browser.press("a")
    assert "out of sight" in browser.text("#message")
    browser.press_with_shift("2")
    browser.press(Keys.LEFT)
    browser.click("Maybe 0")
    browser.press(Keys.DELETE, "c", "gas", Keys.ENTER)
    assert verdicts(browser.labels()) == {ids[30]: 5, ids[31]: 2} and "gas" not in browser.labels()


def test_labels_load_again_and_no_file_costs_a_verdict(browser, make_page, tmp_path):
    page, ids = make_page(reviewer="Ada")
    browser.open(page.path)
    browser.press("51c", "odd", Keys.ENTER, "4")
    saved = browser.download(tmp_path / "saved.dat")
    browser.evaluate("localStorage.clear(), sessionStorage.clear()")  # as on another computer
    browser.reload()
    browser.press("2")
    assert "2 new verdicts. On 1 candidate the file differs" in browser.load(saved)
    assert browser.text("#detectid") == ids[3]
    assert verdicts(browser.download(tmp_path / "kept.dat"))[ids[0]] == 2
    browser.load(saved)
    browser.click("Use the file's")
    assert browser.download(tmp_path / "again.dat").read_text() == saved.read_text()

    text = saved.read_text()
    refused = {
        "another page": re.sub(r"p[0-9a-f]{12}", "p0123456789ab", text).replace(" 0 0 -1.0", " 1 1 -1.0"),
        "from another page": f"detectid vis_class flag\n{ids[5]} 5 1\n42 5 1\n",
        "should name detectid": "<html>",
        "values for 9 columns": text[:-30],
        "class 6": f"detectid vis_class flag\n{ids[4]} 5 1\n{ids[5]} 6 1\n",
    }
    for words, content in refused.items():
        (tmp_path / "bad.dat").write_text(content)
        assert words in browser.load(tmp_path / "bad.dat")
    assert browser.download(tmp_path / "after.dat").read_text() == saved.read_text()

    ascii.write(ascii.read(saved), tmp_path / "spreadsheet.csv", format="csv")
    assert browser.load(tmp_path / "spreadsheet.csv") == "Loaded 0 new verdicts."

    # The widget rewrites a file without our columns; here an editor has added a BOM and CRLF too.
    widget = ascii.read(saved)[WIDGET_COLUMNS]
    widget[widget["detectid"].tolist().index(int(ids[9]))] = (int(ids[9]), 11, 1, 0.25, 2, "b c")
    ascii.write(widget, tmp_path / "widget.dat")
    (tmp_path / "widget.dat").write_text((tmp_path / "widget.dat").read_text(), "utf-8-sig", newline="\r\n")
    assert browser.load(tmp_path / "widget.dat") == "Loaded 1 new verdict."
    assert list(ascii.read(browser.download(tmp_path / "last.dat")).iterrows(*WIDGET_COLUMNS)) == list(
        widget.iterrows()
    )


def test_ids_keep_every_digit_and_text_stays_text(browser, make_page, batch, tmp_path):
    ids = 2**53 + np.array([1, 3, 5])  # none of which JavaScript's numbers can hold
    np.savez(tmp_path / "images.npz", images=batch.images[:3], detectid=ids)
    name = '</script><img src=x onerror="window.hit=1">'
    page, _ = make_page("<b>{{7}}", tmp_path / "images.npz", model="synthetic", reviewer=name, shuffle=False)
    comments = [name, '=1+1 # "Lyα", 5\\', "007"]
    browser.open(page.path)
    assert browser.text("#plots") == "" and "fibre 1" not in browser.text("#tiles")
    for comment in comments:
        browser.press("c", comment, Keys.ENTER, "3")
    browser.press("v")
    assert name in browser.element("#thumbnails").get_attribute("textContent")
    assert browser.evaluate("[window.hit, document.querySelector('img, b')]") == [None, None]

    file = browser.download(tmp_path / "labels.dat")
    labels = ascii.read(file, encoding="utf-8")
    assert labels["detectid"].tolist() == ids.tolist() and set(labels["reviewer"]) == {name}
    assert [comment.strip() for comment in labels["comments"]] == comments and '"=' not in file.read_text()
    browser.evaluate("localStorage.clear()")
    browser.reload()
    browser.load(file)
    assert browser.download(tmp_path / "again.dat").read_text() == file.read_text()


class _AsJupyterServes(http.server.SimpleHTTPRequestHandler):
    """Jupyter sends a user's HTML files in a sandbox, which forbids storage and downloads."""

    def end_headers(self):
        self.send_header("Content-Security-Policy", "sandbox allow-scripts")
        super().end_headers()


def test_in_jupyters_sandbox_it_warns_and_loses_no_verdict(browser, make_page, tmp_path):
    page, ids = make_page()
    handler = functools.partial(_AsJupyterServes, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        browser.open(f"http://127.0.0.1:{server.server_port}/{page.path.name}")
        assert "refuses to store" in browser.text("#notices")
        browser.press("Ada", Keys.ENTER, "51")
        browser.reload()
        browser.press("4d")
        server.shutdown()
    text = browser.element("#labels-text").get_attribute("value")
    assert verdicts(text) == dict(zip(ids, [5, 1, 4], strict=False))
    assert "Downloads are usually blocked here" in browser.text("#message")
    assert not list(browser.downloads.iterdir())
    assert all("sandboxed" in error for error in browser.errors())


def test_storage_that_fills_up_gets_a_warning_and_loses_no_verdict(browser, make_page, tmp_path):
    page, ids = make_page(reviewer="Ada")
    browser.open(page.path)
    browser.press("5")
    assert browser.text("#notices") == ""
    browser.evaluate("Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError') }")
    browser.press("1")
    assert "refuses to store" in browser.text("#notices")
    browser.reload()
    assert verdicts(browser.download(tmp_path / "labels.dat")) == {ids[0]: 5, ids[1]: 1}


def test_the_browser_draws_the_cards_pixels_and_fits_small_screens(browser, make_page):
    page, _ = make_page(reviewer="Ada Lovelace", maps=True)
    card = page.cards[0]
    browser.open(page.path)
    browser.press("5", Keys.LEFT)
    for number, pixels in ((0, card.image), (4, card.fibers[1])):
        red = browser.evaluate(
            "[...document.querySelectorAll('#tiles canvas')[arguments[0]].getContext('2d')"
            ".getImageData(0, 0, 40, 9).data]",
            number,
        )[::4]
        assert (
            np.corrcoef(red, pixels[::-1].ravel())[0, 1] < -0.5
        )  # dark is bright, and row 0 is at the bottom
    left, width, peak = browser.evaluate(
        """(() => {
          const path = document.querySelector('.fit'), box = path.ownerSVGElement.viewBox.baseVal;
          const step = path.getTotalLength() / 999;
          const points = Array.from({length: 999}, (_, i) => path.getPointAtLength(i * step));
          return [box.x, box.width, points.reduce((a, b) => (b.y < a.y ? b : a)).x];
        })()"""
    )
    ticks = browser.evaluate(
        "[...document.querySelectorAll('#plots figure:first-child .wave-tick')]"
        ".map((tick) => [parseFloat(tick.style.left) / 100, Number(tick.textContent)])"
    )
    assert np.polyval(np.polyfit(*np.transpose(ticks), 1), (peak - left) / width) == pytest.approx(
        card.wave, abs=1
    )

    for size in (SMALL_LAPTOP, (1024, 520), (800, 600)):
        browser.resize(*size)
        overflowing = browser.evaluate(
            "[...document.querySelectorAll('html, header, main, footer')]"
            ".filter((e) => e.scrollWidth > e.clientWidth || e.scrollHeight > e.clientHeight)"
            ".map((e) => e.tagName)"
        )
        assert overflowing == [], size
