"""`train` and `evaluate` with a table of repeats, against the simulator's truth, which they never see."""

import json
import re

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from toy_repeats import toy_repeats

import hetdex_cnn
from hetdex_cnn.training.fitting import evidence_loss

QUICK = {"max_epochs": 1, "settings": {"channels": 1, "kernel1": 1, "kernel2": 1, "folds": 2}, "jobs": 1}
NEEDS_SURE_LABELS = re.compile(r"\b(auc|f1|recall|precision)\b|accuracy", re.IGNORECASE)


@pytest.fixture(scope="module")
def repeats(stored):
    return toy_repeats(stored)


@pytest.fixture(scope="module")
def model(batch, repeats, tmp_path_factory):
    folder = tmp_path_factory.mktemp("from_repeats") / "model"
    recipe = {"recipe": "tuned", "max_epochs": 4, "settings": {"folds": 2}}
    return hetdex_cnn.train(batch, repeats[:1800], folder, jobs=1, **recipe)


def folds(model):
    with np.load(model.folder / "split.npz") as split:
        return split["fold"]


def test_the_loss_and_its_gradient_are_the_calibrations():
    logits = torch.linspace(-6, 6, 50, dtype=torch.float64, requires_grad=True)
    q = torch.from_numpy(np.r_[0, 1, np.random.default_rng(0).random(46), 0, 1])
    p = torch.sigmoid(logits)
    ours, plain = evidence_loss(logits, q), -torch.log(p * q + (1 - p) * (1 - q)).mean()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(plain, logits))


def test_for_sure_labels_the_loss_is_exactly_the_cross_entropy():
    logits = torch.linspace(-200, 200, 101, requires_grad=True)
    label = (torch.arange(101) % 2).float()
    ours = evidence_loss(logits, label)
    usual = torch.nn.functional.binary_cross_entropy_with_logits(logits, label)
    assert ours == usual
    assert torch.equal(*(torch.autograd.grad(loss, logits)[0] for loss in (ours, usual)))


def test_a_network_learns_real_from_false_and_claims_nothing_that_needs_labels(model, batch, truth, run):
    assert roc_auc_score(truth["label"][1800:], model.predict(batch[1800:])[0]) > 0.62
    assert model.card["loss"]["combined"]["change"][0] < 0
    card = json.dumps({key: value for key, value in model.card.items() if key != "options"})
    assert not NEEDS_SURE_LABELS.search(card)
    assert set(model.card["data"]["groups"]) == {"high", "low"}
    assert "measurements on other nights" in run("info", model.folder).out


def test_a_model_from_repeats_has_a_report_on_sure_labels(model, batch, truth, tmp_path):
    assert hetdex_cnn.evaluate(batch, truth[1700:1900], tmp_path / "e", model)["left_out"] <= 100
    assert (tmp_path / "e/figures/learning.pdf").exists()


@pytest.mark.parametrize("by", ["visit_group", "shotid"])
def test_rows_are_held_out_in_whole_groups(by, batch, repeats, tmp_path):
    table = repeats[:600].copy()
    table.remove_column("visit_group")
    table[by] = 20200101001 + np.arange(600) % 60
    fold = folds(hetdex_cnn.train(batch, table, tmp_path / "m", **QUICK)).reshape(10, 60)
    assert (fold == fold[0]).all()
    assert np.bincount(fold[0]).tolist() == [12, 24, 24]


def test_too_few_rows_or_groups_are_refused(batch, repeats, tmp_path):
    with pytest.raises(hetdex_cnn.InputError, match="too few to learn from"):
        hetdex_cnn.train(batch, repeats[:400], tmp_path / "m", **QUICK)
    table = repeats[:600].copy()
    table["visit_group"] %= 2
    with pytest.raises(hetdex_cnn.InputError, match="2 groups"):
        hetdex_cnn.train(batch, table, tmp_path / "m", **QUICK)


def test_tuning_compares_losses_and_knows_harm(stored, repeats, run, tmp_path):
    repeats.write(tmp_path / "repeats.fits")
    ruin = ["--set", "learning_rate=1", "--set", "weight_decay=1", "--set", "folds=2", "--max-epochs", 1]
    given = [stored / "cutouts.h5", "--labels", tmp_path / "repeats.fits", "--jobs", 1]
    said = run("train", *given, "--init", "synthetic", *ruin, "-o", tmp_path / "m").err
    assert "the tuned model is worse than synthetic: its loss" in said
    assert not NEEDS_SURE_LABELS.search(said)
    loss = hetdex_cnn.load_model(tmp_path / "m").card["tuning"]["loss"]["combined"]
    assert loss["change"][0] == pytest.approx(loss["tuned"][0] - loss["start"][0])


def test_tuning_tests_on_no_partner_of_a_row_that_the_start_knows(batch, repeats, tmp_path):
    start = hetdex_cnn.train(batch, repeats[:1200:2], tmp_path / "start", **QUICK)
    tuned = hetdex_cnn.train(batch, repeats[:1200], tmp_path / "tuned", init=start, seed=1, **QUICK)
    pairs = folds(tuned)[:1200].reshape(600, 2)
    assert pairs[folds(start) > 0].all()
    assert not pairs.all()


def test_evaluate_gives_each_models_purity(model, stored, batch, truth, repeats, run, tmp_path):
    repeats.write(tmp_path / "repeats.fits")
    given = [stored / "cutouts.h5", "--labels", tmp_path / "repeats.fits", "-o", tmp_path / "e"]
    said = run("evaluate", *given, "--model", model.folder, "--model", "synthetic-fibers").err
    written = (tmp_path / "e/metrics.json").read_text()
    assert not NEEDS_SURE_LABELS.search(said + written)
    assert (tmp_path / "e/figures/purity.pdf").exists()
    held_out = np.r_[folds(model) == 0, np.ones(1200, bool)]
    models = model, hetdex_cnn.load_model("synthetic-fibers")
    for one, cuts in zip(models, json.loads(written)["purity"].values(), strict=True):
        score = one.predict(batch)[0]
        assert len(cuts) == 10
        assert cuts[-1]["kept"] == held_out.sum()
        for cut in cuts[2:]:
            kept = held_out & (score >= cut["threshold"] - 1e-6)
            assert cut["purity"] == pytest.approx(truth["label"][kept].mean(), abs=0.1)
            assert cut["floor"] == pytest.approx(1 - 2 * np.mean(repeats["repeat_sn"][kept] < 0), abs=0.01)
            assert f"{cut['purity']:.3f}" in said


@pytest.mark.parametrize("selected", [slice(None), slice(1, None, 2)])
def test_evaluate_leaves_out_partners_even_of_unselected_rows(selected, batch, repeats, tmp_path):
    table = repeats["detectid", "sn", "repeat_sn", "repeat_depth", "visit_group"]
    table["detectid"], table.meta = np.arange(3000), {}
    model = hetdex_cnn.train(batch.images, table[:1200:2], tmp_path / "m", **QUICK)
    metrics = hetdex_cnn.evaluate(batch.images, table, model=model, detectid=table["detectid"][selected])
    assert metrics["left_out"] == np.count_nonzero(folds(model)) * len(table[selected]) // 1500


def test_evaluate_takes_finished_scores_and_no_option_for_sure_labels(stored, repeats):
    scores = hetdex_cnn.score(stored / "cutouts.h5")
    (cuts,) = hetdex_cnn.evaluate(None, repeats, scores=scores)["purity"].values()
    assert cuts[0]["purity"] > cuts[-1]["purity"] + 0.2
    with pytest.raises(hetdex_cnn.InputError, match="need labels of real and false"):
        hetdex_cnn.evaluate(None, repeats, scores=scores, threshold=0.5)
