import dataclasses

import numpy as np
import pytest
import tables
import torch
from astropy.table import Table
from helpers import elixer_scores

import hetdex_cnn

MODEL = "synthetic"


@pytest.fixture(scope="module")
def few(batch):
    return batch[:12]


@pytest.fixture(scope="module")
def expected(few):
    return elixer_scores(few.images, hetdex_cnn.load_model(MODEL).folder)


def _fiber_images(path, few, width=100):
    pad = ((0, 0), (0, 0), (width - 100) // 2 * np.ones(2, int))
    rows = np.zeros(len(few), [("detectid", "i8"), ("im_wave", "f4", width), ("im_sum", "f4", (9, width))])
    rows["detectid"], rows["im_sum"] = few.detectid, np.pad(few.images, pad, constant_values=99)
    with tables.open_file(path, "w") as h5:
        h5.create_table("/", "FiberImages", obj=rows)


def _write(form, folder, few):
    if form == "stack.npy":
        np.save(folder / form, few.images.astype(">f8"))
    elif form == "stack.npz":
        np.savez(folder / form, images=few.images, detectid=few.detectid)
    elif form == "wide.h5":
        _fiber_images(folder / form, few, 120)
    else:
        (folder / form / "hdr3").mkdir(parents=True)
        for k, (detectid, image, wave) in enumerate(zip(few.detectid, few.images, few.wave, strict=True)):
            if form == "npy":
                np.save(folder / form / "hdr3" / f"{detectid}.npy", image)
            elif form == "text":
                np.savetxt(folder / form / f"imsum2D_{detectid}.txt", np.vstack([wave, image]))
            else:
                _fiber_images(folder / form / f"im2D_202001010{k:02}.h5", few[k])
    return folder / form


@pytest.mark.parametrize("form", ["stack.npy", "stack.npz", "wide.h5", "npy", "text", "shots"])
def test_every_form_gives_the_networks_scores(form, tmp_path, few, expected):
    path = _write(form, tmp_path, few)
    found = hetdex_cnn.score(path, MODEL)
    assert found["detectid"].tolist() == (list(range(12)) if form == "stack.npy" else few.detectid.tolist())
    np.testing.assert_allclose(found["cnn_score"], expected, atol=1e-5)
    assert hetdex_cnn.info(path)["rows"] == 12
    with pytest.raises(hetdex_cnn.InputError, match="needs single fibres"):
        hetdex_cnn.score(path, "synthetic-fibers")
    with pytest.raises(hetdex_cnn.ModelError, match="fetch-model"):
        hetdex_cnn.score(path)


@pytest.mark.parametrize("model", [MODEL, "synthetic-fibers"])
def test_a_single_shot_reduction_is_centred_and_marked_narrow(tmp_path, batch, model):
    some, path, part = batch[:400], tmp_path / "ssr_20240101v001.h5", slice(50 - 24, 50 + 25)
    kinds = [
        ("weight", "f2", 4),
        ("wavelength", "f4", 49),
        ("img_sum", "f2", (9, 49)),
        ("img_arr", "f2", (4, 9, 49)),
    ]
    rows = np.zeros(400, [("detectid", "i8"), *kinds])
    rows["detectid"], rows["weight"] = 20240101_001_000 + np.arange(400), 0.6 * some.weights
    rows["img_sum"], rows["img_arr"], rows["wavelength"] = (
        some.images[..., part],
        some.fibers[..., part],
        some.wave[:, part],
    )
    with tables.open_file(path, "w", filters=tables.Filters(1)) as h5:
        h5.create_table("/", "Fiber2DCutouts", obj=rows)
        h5.create_table(
            "/", "Detections", obj=Table({"detectid": rows["detectid"][::-1], "sn": some.sn[::-1]}).as_array()
        )
    found = hetdex_cnn.score(path, model)
    full = hetdex_cnn.score_cutouts(some, model)
    assert np.all(found["cnn_status"] & 64)
    centred = dataclasses.replace(some, images=some.images[..., part], fibers=some.fibers[..., part])
    np.testing.assert_allclose(found["cnn_score"], hetdex_cnn.score_cutouts(centred, model), atol=0.01)
    assert np.corrcoef(found["cnn_score"], full)[0, 1] > 0.75  # 0.89 ± 0.01 for the paper's network
    with pytest.raises(hetdex_cnn.InputError, match="49 columns"):
        hetdex_cnn.annotate(path, model)


def test_estimating_the_full_windows_statistics_beats_ignoring_them(batch):
    images = batch.images[(batch.status == 0) & (batch.sn > 8)]
    crop, full = images[..., 30:70], hetdex_cnn.score_cutouts(images, MODEL)
    own_statistics = np.concatenate(
        [crop[..., 5:35], crop, crop[..., 5:35]], axis=-1
    )  # as much line as the crop has
    ours, naive = (np.abs(hetdex_cnn.score_cutouts(x, MODEL) - full).mean() for x in (crop, own_statistics))
    assert ours < 0.85 * naive  # the ratio is 0.46 ± 0.08 over resampled rows


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(">f8"),
        lambda x: np.asfortranarray(x),
        lambda x: x.reshape(3, 4, 9, 100),
        lambda x: list(x),
        lambda x: np.ma.MaskedArray(x),
        lambda x: torch.tensor(x, requires_grad=True)[:, None],
        lambda x: np.pad(x, ((0, 0), (21, 20), (0, 0)), constant_values=np.nan),
    ],
)
def test_score_cutouts_takes_whatever_get_spec2d_returns(form, few, expected):
    images = form(few.images.copy())
    found = hetdex_cnn.score_cutouts(images, MODEL)
    assert found.dtype == np.float32 and found.shape == (
        (12,) if isinstance(images, list) else images.shape[:-2]
    )
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-5)


def test_unusable_cutouts_get_nan_and_a_status(few, expected):
    images = np.ma.MaskedArray(few.images.astype(float))
    images[0], images[1], images[2, 0, 0], images[3, 4, 50], images[4, 1, 1] = (
        0,
        7.3,
        np.nan,
        np.inf,
        np.ma.masked,
    )
    images[5] *= 1e30
    images[6] *= 1e-17
    found = hetdex_cnn.score(images, MODEL)
    assert (found["cnn_status"][:7] & 15).tolist() == [4] * 7
    for scores in (found["cnn_score"], hetdex_cnn.score_cutouts(images, MODEL)):
        np.testing.assert_allclose(scores, np.r_[[np.nan] * 7, expected[7:]], atol=1e-5)
    assert hetdex_cnn.score_cutouts(few.images[0], MODEL).shape == ()
    assert hetdex_cnn.score_cutouts(few.images[:0], MODEL).shape == (0,)


@pytest.mark.parametrize("images", [np.ones((2, 100, 9)), np.ones((2, 5, 100)), np.ones(100), [["a"]]])
def test_other_shapes_are_refused(images):
    with pytest.raises(hetdex_cnn.InputError):
        hetdex_cnn.score_cutouts(images, MODEL)
