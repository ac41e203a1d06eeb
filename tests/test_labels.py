"""Votes, counterparts and the team's verdicts, and the labels made of them."""

import csv
import gzip
import json

import numpy as np
import pytest
from astropy.table import MaskedColumn, Table
from sklearn.metrics import cohen_kappa_score

import hetdex_cnn
from hetdex_cnn.labels import export as export_reader
from hetdex_cnn.labels.tables import read_labels

WORKFLOW, KEEP, BACK = "Fishing for Signal in a Sea of Noise", "Keep this Galaxy", "Throwback"
A, B = 3_000_000_001, 5_000_000_002


def refused(match):
    return pytest.raises(hetdex_cnn.InputError, match=match)


def answer(value, task="T0", wording=None):
    return {"task": task, "task_label": wording or f"Question {task}", "value": value}


def _export(path, votes, key="detectid", order=1, **dialect):
    """Each vote is a volunteer, an id, an answer or a list of tasks, and perhaps a workflow's id and name."""
    rows = []
    for number, (user, detectid, given, *workflow) in enumerate(votes):
        tasks = given if isinstance(given, list) else [answer(given)]
        rows.append(
            [number, user, *(workflow or (1, WORKFLOW)), *map(json.dumps, [tasks, {"7": {key: detectid}}])]
        )
    with open(path, "w", newline="") as file:
        file.write("An export with annotations\n\n")
        names = [
            "classification_id",
            "user_name",
            "workflow_id",
            "workflow_name",
            "annotations",
            "subject_data",
        ]
        csv.writer(file, **dialect).writerows([names, *rows[::order]])
    return path


@pytest.mark.parametrize("form", ["commas", "semicolons", "tabs", "sorted", "gzip", "utf-16"])
def test_votes_count_once_and_each_dropped_one_is_counted(tmp_path, monkeypatch, form):
    votes = [(f"u{k}", A, KEEP if k < 7 else BACK) for k in range(10)]
    votes += [(f"u{k}", B, KEEP) for k in range(9)]
    votes += [("u9", A, KEEP), ("v", A, None), ("x", "none", KEEP), ("u0", B, KEEP)]
    votes += [("w", A, KEEP, 2, f"{WORKFLOW} (trial)"), ("y", A, ["no task"])]
    layout = {"semicolons": {"delimiter": ";"}, "tabs": {"delimiter": "\t"}, "sorted": {"order": -1}}
    path = _export(tmp_path / "export.csv", votes, **layout.get(form, {}))
    if form == "gzip":
        path.write_bytes(gzip.compress(path.read_bytes()))
    if form == "utf-16":
        path.write_bytes(path.read_bytes().decode("utf-8-sig").encode("utf-16"))
    monkeypatch.setattr(export_reader, "_ROWS_AT_ONCE", 7)
    table = hetdex_cnn.count_votes(path)
    assert [tuple(row) for row in table] == [(A, np.float32(0.7), 10)]
    once = dict.fromkeys(["no answer", "another workflow", "no detectid", "unreadable"], 1)
    assert table.meta["dropped"] == {**once, "repeated": 2, "too few votes": 9}
    assert table.meta["answers"] == {KEEP: 19, BACK: 3}
    table = hetdex_cnn.count_votes(path, unfinished=True)
    assert table["n_votes"].tolist() == [10, 9] and np.isnan(table["dee_prob"]).tolist() == [False, True]


def test_an_export_with_other_words_says_which_option_it_needs(run, tmp_path):
    answers = ["Yes"] * 6 + ["Yes!"] * 3 + ["No", "Unsure"]
    export = _export(tmp_path / "export.csv", [(k, A, given) for k, given in enumerate(answers)], key="name")
    words = ["votes", export, "-o", tmp_path / "votes.csv"]
    assert WORKFLOW in run(*words, "--workflow", "9", status=1).err
    assert "--keep" in run(*words, status=1).err
    assert "'Yes' (6)" in run(*words, "--keep", "yes", status=1).err
    words += ["--keep", "Yes", "--keep", "Yes!"]
    assert "'No' (1), 'Unsure' (1)" in run(*words, status=1).err
    assert "Nobody answered 'no'" in run(*words, "--throwback", "no", status=1).err
    assert "--id-key" in run(*words, "--throwback", "No", status=1).err
    assert "1  answered 'Unsure': dropped" in run(*words, "--throwback", "No", "--id-key", "name").err
    assert Table.read(tmp_path / "votes.csv")["dee_prob"].tolist() == [0.9]


@pytest.mark.parametrize(
    ("ballots", "options", "expected"),
    [
        (["Line (real)", "Line (fake)", "Line (fake)", "Line (fake)"], {"keep": "Line (real)"}, 0.25),
        ([0, 0, 0, 1], {"keep": "0"}, 0.75),
        ([BACK, BACK], {}, 0),
        ([[answer([answer("a note", "T1"), answer([v])], "T2")] for v in (KEEP, BACK)], {}, 0.5),
        # A new first question takes over the key T0.
        ([KEEP, [answer("Sharp", "T0", "Focus?"), answer(BACK, "T1", "Question T0")]], {}, 0.5),
        (["Yes", [answer("No", "T0", "Reworded")]], {"keep": "Yes"}, 0.5),
        ([KEEP, [answer("Sharp", "T1")]], {}, 1),
        ([[answer("Yes"), answer(v, "T1")] for v in ("Yes", "No")], {"keep": "Yes"}, "task="),
        ([[answer("Yes"), answer(v, "T1")] for v in ("Yes", "No")], {"keep": "Yes", "task": "T1"}, 0.5),
        ([KEEP, BACK, "Keep this galaxy"], {}, "'Keep this galaxy'"),
        ([None], {}, "no vote"),
    ],
)
def test_the_verdict_is_found_among_tasks_and_answers(tmp_path, ballots, options, expected):
    export = _export(tmp_path / "export.csv", [(k, A, ballot) for k, ballot in enumerate(ballots)])
    if isinstance(expected, str):
        with refused(expected):
            hetdex_cnn.count_votes(export, min_votes=1, **options)
    else:
        assert hetdex_cnn.count_votes(export, min_votes=1, **options)["dee_prob"].tolist() == [expected]


def test_votes_without_names_are_not_repeats_of_one_volunteer(tmp_path):
    export = _export(tmp_path / "export.csv", [("", A, KEEP)] * 3 + [("", A, BACK), ("u", A, BACK)] * 2)
    assert [tuple(row) for row in hetdex_cnn.count_votes(export, min_votes=1)] == [(A, 0.5, 6)]


def test_an_export_that_is_cut_off_is_refused(tmp_path):
    export = _export(tmp_path / "export.csv", [(k, A, KEEP) for k in range(12)])
    export.write_bytes(export.read_bytes()[:-9])
    with refused("cut off"):
        hetdex_cnn.count_votes(export)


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
        (0.0, ("specz", 0, 0.14), "throwback"),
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
    labels = hetdex_cnn.make_labels(catalog, votes=votes, repeats=[A + 14], **others)
    expected = [(A + k, int(why != "throwback"), why) for k, (_, _, why) in enumerate(cases) if why]
    assert [tuple(row) for row in labels["detectid", "label", "reason"]] == expected
    assert labels.meta["counts"]["likely real"] == [6, 6] and labels.meta["left_out"]["AGN"] == 1


def lines(n):
    columns = {"detectid": A + np.arange(n), "ra": 150.0 + np.arange(n), "dec": np.zeros(n)}
    return Table({**columns, "wave": np.full(n, 3.5 * 1215.67), "sn": np.full(n, 6.0)})


@pytest.mark.parametrize(
    ("kind", "position", "columns", "confirmed"),
    [
        ("specz", "TARGET_RA TARGET_DEC", {"Z": 2.5, "ZWARN": MaskedColumn([0, 4, 0], mask=[0, 0, 1])}, [0]),
        (
            "specz",
            "RA_HETDEX DEC_HETDEX",
            {
                "VI_Z": 2.5,
                "VI_QUALITY": [2.5, 3, 4],
                "DEX_FLAG": [1, 1, 0],
                "Z": 0.1,
                "ZWARN": 4,
                "TARGET_RA": 0,
            },
            [1],
        ),
        (
            "photoz",
            "ALPHA_J2000 DELTA_J2000",
            {"lp_zBEST": 2.5, "FLAG_COMBINED": [1, 0, 0], "lp_type": [0, 1, 2]},
            [2],
        ),
        ("photoz", "RAJ2000 DEJ2000", {"EZzphot": [2.5, -99, 2.5], "FlagCOMBINED": [0, 0, 1], "z": 24}, [0]),
    ],
)
def test_archives_names_are_known_and_their_flags_obeyed(kind, position, columns, confirmed):
    other = lines(3)["ra", "dec"]
    other.rename_columns(["ra", "dec"], position.split())
    for name, values in columns.items():
        other[name] = values
    assert (hetdex_cnn.make_labels(lines(3), **{kind: other})["detectid"] - A).tolist() == confirmed


def test_an_option_names_a_column(run, tmp_path):
    lines(2).write(tmp_path / "lines.fits")
    (tmp_path / "z.csv").write_text("x,y,z,z_best\n150,0,24.5,2.5\n151,0,25.1,0.3\n")
    words = ["label", tmp_path / "lines.fits", "--specz", tmp_path / "z.csv", "-o", tmp_path / "labels.csv"]
    assert "no column ra" in run(*words, status=1).err
    words += ["--column", "ra=x", "--column", "dec=y"]
    assert "z is no redshift" in run(*words, status=1).err
    assert "z_bset" in run(*words, "--column", "z=z_bset", status=1).err
    run(*words, "--column", "z=z_best")
    assert Table.read(tmp_path / "labels.csv")["detectid"].tolist() == [A]


def verdicts(classes, first=0, **more):
    table = Table({"detectid": A + first + np.arange(len(classes)), "vis_class": classes})
    for name, values in {"flag": 1, **more}.items():
        table[name] = values
    return table


def test_classes_mean_what_todays_widget_means():
    team = verdicts([-1, 1, 2, 3, 4, 5, 11, 12, 0, 5], flag=[1] * 8 + [0, 0])
    labels = read_labels(team)
    assert dict(zip(labels.detectid - A, labels.label, strict=True)) == {
        0: 0,
        1: 0,
        2: 0,
        4: 1,
        5: 1,
        6: 1,
        7: 1,
    }
    assert labels.kind == "team" and labels.row.tolist() == (labels.detectid - A).tolist()
    assert read_labels(team[:9]["detectid", "vis_class"]).label.tolist() == labels.label.tolist()


@pytest.mark.parametrize(
    "team", [verdicts([0, 5]), verdicts([6, 5]), verdicts([2, 5], vis_type=["LAE", "Other"])]
)
def test_another_widgets_file_is_refused_until_its_classes_are_given(team):
    with refused("real_classes"):
        read_labels(team)
    assert read_labels(team, real_classes="0,2,6", false_classes=[5]).label.tolist() == [1, 0]
    with refused("in both"):
        read_labels(team, real_classes="0,5", false_classes=[5])


def test_the_real_team_file(real):
    with refused(r"0 \(39 rows\)"):
        hetdex_cnn.make_labels(team=real / "team_labels.dat")
    labels = hetdex_cnn.make_labels(team=real / "team_labels.dat", real_classes=[0, 4, 5], false_classes=[-1])
    stored = Table.read(real / "team_labels.dat", format="ascii")
    assert set(labels["detectid"][labels["label"] == 1]) == set(
        stored["detectid"][np.isin(stored["vis_class"], [0, 4, 5])]
    )


def test_reviewers_are_merged_and_their_agreement_reported(run, tmp_path):
    said = {"Ada L": [5, 5, 1, 1, 5, 3, 4], "Bé": [5, 1, 1, 4, 1, 1, 4], "Cy": [4, 4]}
    for number, (name, classes) in enumerate(said.items()):
        verdicts(classes, reviewer=name).write(tmp_path / f"{number}.dat", format="ascii")
    files = [tmp_path / f"{number}.dat" for number in (0, 1, 1, 2)]
    labels = hetdex_cnn.make_labels(team=files)
    assert [tuple(row) for row in labels["label", "n_reviewers"]] == [(1, 3), (1, 3), (0, 2), (0, 1), (1, 2)]
    assert (labels["detectid"] - A).tolist() == [0, 1, 2, 5, 6] and labels.meta["team"]["tied"] == 2
    pair = labels.meta["team"]["pairs"][0]
    assert pair["kappa"] == pytest.approx(cohen_kappa_score([1, 1, 0, 0, 1, 1], [1, 0, 0, 1, 0, 1]))
    err = run("label", "--team", files[0], "--team", files[1], "-o", tmp_path / "labels.fits").err
    assert "Ada L and Bé agree on 50% of 6" in err


def test_a_name_in_two_cases_and_a_file_by_two_paths_are_one_reviewer(run, tmp_path):
    team = [verdicts([5, 5], reviewer="Night"), verdicts([5, 5], reviewer="night")]
    labels = hetdex_cnn.make_labels(team=[*team, verdicts([5, 1], reviewer="Day")])
    assert labels["detectid"].tolist() == [A] and labels.meta["team"]["reviewers"] == {"Day": 2, "Night": 2}
    verdicts([5, 5]).write(tmp_path / "a.csv")
    verdicts([5, 1]).write(tmp_path / "b.csv")
    (tmp_path / "link.csv").symlink_to(tmp_path / "a.csv")
    err = run("label", "--team", *sorted(tmp_path.glob("*.csv")), "-o", tmp_path / "labels.fits").err
    assert "link.csv is the same file as" in err
    assert [tuple(row) for row in Table.read(tmp_path / "labels.fits")["detectid", "n_reviewers"]] == [(A, 2)]


def test_a_reviewers_differing_verdicts_are_named_and_do_not_count(caplog):
    early, late = verdicts([5, 5, 5, 5], reviewer="Ada"), verdicts([5, 1, 3, 1], reviewer="ada")
    labels = hetdex_cnn.make_labels(team=[early, early, late, verdicts([1], 3, reviewer="Bo")])
    assert [tuple(row) for row in labels["detectid", "label"]] == [(A, 1), (A + 3, 0)]
    (warning,) = caplog.messages
    assert f"Ada gave differing verdicts on 3 ids ({A + 1}" in warning and "table 3" in warning


def test_only_rows_that_pass_flag_best_are_labelled():
    catalog = lines(3)
    catalog["dee_prob"], catalog["flag_best"] = 0.0, [1, 0, np.nan]
    labels = hetdex_cnn.make_labels(catalog)
    assert labels["detectid"].tolist() == [A] and labels.meta["left_out"]["flag_best not 1"] == 2
    catalog["flag_best"] = np.nan
    assert len(hetdex_cnn.make_labels(catalog)) == 3


def test_a_counterpart_outranks_the_team_and_the_team_the_volunteers():
    catalog = lines(4)
    catalog["dee_prob"] = [0.5, 0.9, 0.0, 0.9]
    labels = hetdex_cnn.make_labels(catalog, team=verdicts([1, 1, 5, 5]), repeats=[A])
    assert [tuple(row) for row in labels["label", "reason"]] == [
        (1, "repeat"),
        (0, "team"),
        (1, "team"),
        (1, "keep+team"),
    ]


@pytest.mark.parametrize("suffix", ["fits", "csv"])
def test_only_a_random_sample_calibrates(tmp_path, suffix):
    team = [verdicts([5, 1, 5], picked_by="random"), verdicts([5, 1], 2, picked_by="doubtful")]
    team += [verdicts([5], 4, picked_by="range"), verdicts([1], 5)]
    hetdex_cnn.make_labels(lines(7), tmp_path / f"labels.{suffix}", team=team, repeats=[A + 6])
    labels = read_labels(tmp_path / f"labels.{suffix}")
    assert labels.may_calibrate.tolist() == [True] * 2 + [False] * 5 and labels.kind == "rules"
    assert (
        labels.why_not_calibrate.startswith("2 were picked as doubtful")
        and "2 were chosen by eye" in labels.why_not_calibrate
    )
    assert labels.for_calibration().detectid.tolist() == [A, A + 1]
    with refused("2 were picked as doubtful"):
        read_labels(team[1]).for_calibration()


def test_plain_labels_and_votes():
    table = {"detectid": [A, A, B, 7], "label": [1, 1, 0, -1]}
    assert (read_labels(table).kind, read_labels(table).why_not_calibrate) == ("labels", None)
    assert read_labels(table).detectid.tolist() == [A, B]
    with refused("conflicting"):
        read_labels({**table, "label": [1, 0, 0, 0]})
    votes = read_labels({"detectid": [A, B], "dee_prob": [0.25, -1]}, soft=True)
    assert (votes.kind, votes.label.tolist()) == ("votes", [0.25])
