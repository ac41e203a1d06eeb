import csv
import json

import numpy as np
import pytest
from astropy.table import Table

import hetdex_cnn

WORKFLOW, KEEP, BACK = "Fishing for Signal in a Sea of Noise", "Keep this Galaxy", "Throwback"
A, B = 3_000_000_001, 5_000_000_002


def _export(path, votes, key="detectid", **dialect):
    with open(path, "w", newline="") as file:
        writer = csv.writer(file, **dialect)
        writer.writerow(["user_name", "workflow_id", "workflow_name", "annotations", "subject_data"])
        for user, detectid, answer, *workflow in votes:
            task, subject = json.dumps([{"value": answer}]), json.dumps({"7": {key: detectid}})
            writer.writerow([user, *(workflow or (1, WORKFLOW)), task, subject])
    return path


@pytest.mark.parametrize("dialect", [{}, {"delimiter": ";"}, {"delimiter": "\t"}])
def test_votes_count_once_and_each_dropped_one_is_counted(tmp_path, dialect):
    votes = [(f"u{k}", A, KEEP if k < 7 else BACK) for k in range(10)] + [
        (f"u{k}", B, KEEP) for k in range(9)
    ]
    votes += [
        ("u9", A, KEEP),
        ("v", A, None),
        ("w", A, KEEP, 2, "Other"),
        ("x", "none", KEEP),
        ("u0", B, KEEP),
    ]
    found = hetdex_cnn.count_votes(_export(tmp_path / "export.csv", votes, **dialect))
    assert [tuple(row) for row in found] == [(A, np.float32(0.7), 10)]
    reasons = {"repeated": 2, "no answer": 1, "another workflow": 1, "no detectid": 1, "too few votes": 9}
    assert found.meta["dropped"] == reasons


def test_an_export_with_other_words_says_which_option_it_needs(run, tmp_path):
    export = _export(tmp_path / "export.csv", [(k, A, "Yes" if k else "No") for k in range(10)], key="name")
    words = ["votes", export, "-o", tmp_path / "votes.csv"]
    assert "--id-key" in run(*words, status=1).err
    assert "--keep" in run(*words, "--id-key", "name", status=1).err
    assert WORKFLOW in run(*words, "--workflow", "9", status=1).err
    run(*words, "--id-key", "name", "--keep", "yes")
    assert Table.read(tmp_path / "votes.csv")["dee_prob"].tolist() == [0.9]


def test_every_rule_of_the_paper_on_both_sides_of_its_limit():
    cases = [
        # dee_prob, the counterpart (kind, arcsec away, its z or filter centre), the label's reason
        (0.7, None, "keep"),
        (0.69, None, None),
        (0.1, None, "throwback"),
        (0.11, None, None),
        (-1, None, None),
        (-1, ("specz", 0.9, 2.56), "specz"),
        (-1, ("specz", 1.1, 2.5), None),
        (-1, ("specz", 0, 2.58), None),
        (-1, ("photoz", 0, 2.58), "photoz"),
        (-1, ("photoz", 0, 2.6), None),
        (-1, ("narrowband", 0, 4300), "narrowband"),
        (-1, ("narrowband", 0, 4400), None),
        (0.0, ("specz", 0, 2.5), "specz"),
        (0.0, ("specz", 0, 0.14), None),
        (0.5, None, "repeat"),
        (0.9, None, None),  # an AGN
        (0.9, None, None),  # below the S/N limit
    ]
    n = len(cases)
    catalog = Table({"detectid": A + np.arange(n), "ra": 150.0 + np.arange(n), "dec": np.full(n, 60.0)})
    catalog["wave"], catalog["sn"] = 3.5 * 1215.67, np.float32([4.8] * (n - 1) + [4.79])
    catalog["agn_flag"] = [-1] * (n - 2) + [0, -1]
    others = {
        kind: Table(names=["ra", "dec", "z", "center", "fwhm"]) for kind in ("specz", "photoz", "narrowband")
    }
    for ra, (_, counterpart, _) in zip(catalog["ra"], cases, strict=True):
        if counterpart:
            kind, away, value = counterpart
            others[kind].add_row([ra + 2 * away / 3600, 60, value, value, 75])
    votes = {"detectid": catalog["detectid"], "dee_prob": np.float32([case[0] for case in cases])}
    found = hetdex_cnn.make_labels(catalog, votes=votes, repeats=[A + 14], **others)
    expected = [(A + k, int(why != "throwback"), why) for k, (_, _, why) in enumerate(cases) if why]
    assert [tuple(row) for row in found["detectid", "label", "reason"]] == expected
    assert found.meta["counts"]["likely real"] == [6, 6] and found.meta["left_out"]["AGN"] == 1
