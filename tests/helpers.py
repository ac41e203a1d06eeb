"""Oracles written from the published descriptions, which share no code with the package."""

import hashlib
import json

import h5py
import numpy as np
import tables
import torch
from torch import nn

OURS = ("cnn_", "dee_mean")


class ElixerNetwork(nn.Module):
    """The paper's Table 4, with the names in the collaboration's checkpoints."""

    def __init__(self):
        super().__init__()
        for name, planes, kernel in (("block1", 1, 3), ("block2", 16, 7)):
            conv = nn.Conv2d(planes, 16, kernel, padding=kernel // 2, bias=False)
            self.add_module(
                name, nn.Sequential(conv, nn.BatchNorm2d(16), nn.LeakyReLU(0.1), nn.Dropout2d(0.2))
            )
        self.classifier = nn.Sequential(nn.Linear(16, 32), nn.LeakyReLU(0.1), nn.Linear(32, 1))

    def forward(self, x):
        return self.classifier(self.block2(self.block1(x)).mean(dim=(2, 3)))


def elixer_folds(folder):
    folds = [ElixerNetwork().eval() for _ in range(3)]
    for fold, path in zip(folds, sorted(folder.glob("*.pth")), strict=True):
        fold.load_state_dict(torch.load(path, weights_only=True))
    return folds


def elixer_input(images):
    x = np.asarray(images, np.float32)
    x = (x - x.mean(axis=(1, 2), keepdims=True)) / (x.std(axis=(1, 2), keepdims=True) + 1e-8)
    return torch.tensor(x[:, None, :, 30:70])


def elixer_scores(images, folder):
    with torch.no_grad():
        return np.mean(
            [fold(elixer_input(images)).sigmoid()[:, 0].numpy() for fold in elixer_folds(folder)], axis=0
        )


def write_checkpoints(folder, seed=0):
    """Three folds in the collaboration's layout, with weights large enough that scores spread."""
    folder.mkdir(parents=True)
    torch.manual_seed(seed)
    for k in (1, 2, 3):
        weights = ElixerNetwork().state_dict()
        for name, value in weights.items():
            if value.is_floating_point():
                value.copy_(
                    torch.rand_like(value) + 0.2 if name.endswith("var") else 0.3 * torch.randn_like(value)
                )
        torch.save(weights, folder / f"best_model_14.0.1_d0.2_fold{k}.pth")
    return folder


def digest(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def detections(path):
    with tables.open_file(path) as h5:
        return h5.root.Detections.read()


def record(path):
    with tables.open_file(path) as h5:
        return json.loads(h5.root.Detections.attrs.hetdex_cnn)["columns"]


def survey_data(path):
    """Everything in a file that is not ours: each column's bytes, the attributes and the indexes."""
    found = {}
    with tables.open_file(path) as h5:
        for table in h5.walk_nodes("/", "Table"):
            rows = table.read()
            for name in [name for name in table.colnames if not name.startswith(OURS)]:
                found[table.name, name] = (rows[name].dtype, hashlib.sha1(rows[name].tobytes()).hexdigest())
            for name, index in table.colindexes.items():
                if not name.startswith(OURS):
                    found[table.name, name, "index"] = (
                        index.is_csi,
                        index.dirty,
                        index.read_indices().tobytes(),
                    )
            found[table.name] = {
                n: repr(table.attrs[n]) for n in table.attrs._v_attrnamesuser if n != "hetdex_cnn"
            }
            found[table.name, "title"] = table.title
        found["/"] = {name: repr(h5.root._v_attrs[name]) for name in h5.root._v_attrs._v_attrnames}
    with h5py.File(path) as h5:
        found["nodes"] = sorted(h5)
    return found


def small_file(path, n=3000, **settings):
    """A detection file with no pixels, a full-length string and attributes of its own."""
    rng = np.random.default_rng(0)
    rows = np.zeros(
        n, [("detectid", "i8"), ("shotid", "i8"), ("sn", "f4"), ("multiframe", "S20"), ("pad", "u1", 201)]
    )
    rows["detectid"], rows["shotid"] = 5_000_000_001 + np.arange(n), 20240101001 + np.arange(n) // 1000
    rows["sn"], rows["multiframe"], rows["pad"] = (
        rng.uniform(4.5, 8, n),
        b"multi_315_021_073_LL",
        rng.integers(256, size=(n, 201)),
    )
    with tables.open_file(path, "w", node_cache_slots=1024) as h5:
        table = h5.create_table("/", "Detections", obj=rows, title="Lines", chunkshape=1000, **settings)
        table.attrs.note, table.attrs.limits = "kept", [4.8, 5.5]
        table.cols.detectid.create_csindex()
        h5.create_table("/", "Other", obj=rows[:10])
    return path


def score_table(ids, seed=0, model="a"):
    from astropy.table import Table

    score = np.random.default_rng(seed).random(len(ids), np.float32)
    meta = {"package_version": "0.1.0", "model": model, "model_sha256": model * 64}
    return Table(
        {"detectid": ids, "cnn_score": score, "cnn_status": np.full(len(ids), 16 * (seed % 2), "i4")},
        meta=meta,
    )


def reference_cutout(det, shot, detectid, height, width):
    """get_2Dimage, step by step, from open PyTables files."""
    fibers = det.root.Fibers.read_where(f"detectid == {detectid}")
    index, total = shot.root.Data.FiberIndex.read(), np.zeros((height, width))
    images = reference_images(shot)
    for fiber, weight in zip(fibers, fibers["weight"] / fibers["weight"].sum(), strict=True):
        same = (index["multiframe"] == fiber["multiframe"]) & (index["expnum"] == fiber["expnum"])
        row = shot.root.Data.Fibers[int(np.flatnonzero(same & (index["fibidx"] == fiber["fibnum"] - 1))[0])]
        x = int(np.round(np.interp(fiber["wavein"], row["wavelength"], np.arange(len(row["wavelength"])))))
        y = int(np.round(row["trace"][x]))
        padded = np.pad(
            images[fiber["multiframe"], fiber["expnum"]].astype(float), ((height, height), (width, width))
        )
        top, left = y - height // 2 + height, x - width // 2 + width
        total += weight * padded[top : top + height, left : left + width]
    return total


def reference_images(shot):
    if not hasattr(shot, "images"):
        shot.images = {
            (row["multiframe"], row["expnum"]): row["clean_image"].copy() for row in shot.root.Data.Images
        }
    return shot.images


def same_scores(a, b):
    np.testing.assert_allclose(a["cnn_score"], b["cnn_score"], atol=1e-6)
    np.testing.assert_array_equal(a["cnn_status"], b["cnn_status"])


def hooked_grad_cam(image, folds):
    """Equations 1 to 3 for one cutout, with Y = exp(logit), by hooks: (2, 9, 40)."""
    maps = []
    for fold in folds:
        seen = []
        hooks = [
            b.register_forward_hook(lambda *call, to=seen: to.append(call[2]))
            for b in (fold.block1, fold.block2)
        ]
        logit = fold(elixer_input(image[None]).to(fold.classifier[0].weight.dtype))[0, 0]
        for hook in hooks:
            hook.remove()
        for activation, gradient in zip(seen, torch.autograd.grad(logit, seen), strict=True):
            a, (first, second, third) = (
                activation[0].detach(),
                (logit.detach().exp() * gradient[0] ** n for n in (1, 2, 3)),
            )
            alpha = torch.nan_to_num(second / (2 * second + a.sum(dim=(1, 2), keepdim=True) * third))
            heat = ((alpha * first.relu()).sum(dim=(1, 2), keepdim=True) * a).sum(dim=0)
            maps.append(torch.nan_to_num((heat - heat.min()) / (heat.max() - heat.min())).numpy())
    return np.reshape(maps, (len(folds), 2, 9, 40)).mean(axis=0)


CORRUPTIONS = {
    "saturated": lambda x: np.minimum(x, np.quantile(x, 0.9, axis=(1, 2), keepdims=True)),
    "transposed": lambda x: x.transpose(0, 2, 1).reshape(x.shape),
    "half blank": lambda x: np.where(np.arange(100) < 50, x, 0),
    "sign-flipped": lambda x: -x,
}
