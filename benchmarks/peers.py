"""What users would run instead."""

import json
import os

import pandas
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.harness import REPOSITORY, WORK, process
from tests.helpers import ElixerNetwork, elixer_input


def get_2dimage_seconds(det, *how, n=20):
    line = [REPOSITORY / ".venv-upstream/bin/python", "-m", "benchmarks.upstream_peer", n, *how]
    environment = {**os.environ, "HOME": str(WORK), "PYTHONPATH": str(REPOSITORY)}
    return float(process(*line, cwd=det.parents[2], env=environment).output.split()[-1])


class _Cutouts(Dataset):
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        image = self.images[row]
        return torch.from_numpy((image - image.mean()) / (image.std() + 1e-8))[None, :, 30:70]


def data_loader(images, folds, workers=4):
    """ELiXer's way: batches of 256, fold after fold."""
    loader = DataLoader(_Cutouts(images), batch_size=256, num_workers=workers)
    with torch.no_grad():
        return sum(torch.cat([fold(x).sigmoid() for x in loader]) for fold in folds)[:, 0] / len(folds)


def best_eager(images, folds, batch):
    """BatchNorm folded in, channels last, activations in place, and batches that fit the cache."""
    fused = [
        [
            nn.utils.fuse_conv_bn_eval(*b[:2]).to(memory_format=torch.channels_last)
            for b in (f.block1, f.block2)
        ]
        for f in folds
    ]
    out = []
    with torch.inference_mode():
        for x in torch.from_numpy(images).split(2048):
            sigma, mean = torch.std_mean(x, dim=(1, 2), keepdim=True, correction=0)
            for part in ((x[:, :, 30:70] - mean) / (sigma + 1e-8))[:, None].split(batch):
                total = 0
                for fold, (first, second) in zip(folds, fused, strict=True):
                    y = nn.functional.leaky_relu_(second(nn.functional.leaky_relu_(first(part), 0.1)), 0.1)
                    total = total + fold.classifier(y.mean(dim=(2, 3))).sigmoid()
                out.append(total[:, 0] / len(folds))
    return torch.cat(out)


def training_loop(images, labels, card, epochs):
    """The paper's recipe in plain torch, on as many rows for each fold as the model's ``card`` records."""
    x, y = elixer_input(images), torch.tensor(labels, dtype=torch.float32)[:, None]
    for fold in card["split"]["folds"]:
        rows, held = (torch.arange(sum(fold[part].values())) % len(x) for part in ("augmented", "validation"))
        network, loss = ElixerNetwork(), nn.BCEWithLogitsLoss()
        optimizer = torch.optim.Adam(network.parameters(), 1e-4, weight_decay=1e-4)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=5)
        for _ in range(epochs):
            network.train()
            for pixels, label in DataLoader(TensorDataset(x[rows], y[rows]), 32, shuffle=True):
                optimizer.zero_grad()
                loss(network(pixels), label).backward()
                optimizer.step()
            network.eval()
            with torch.no_grad():
                schedule.step(loss(torch.cat([network(part) for part in x[held].split(64)]), y[held]))


def pandas_votes(export):
    frame = pandas.read_csv(export, usecols=["user_name", "workflow_id", "annotations", "subject_data"])
    frame = frame[frame["workflow_id"] == 1]
    frame["id"] = [int(next(iter(json.loads(text).values()))["detectid"]) for text in frame["subject_data"]]
    frame["answer"] = [json.loads(text)[0]["value"] for text in frame["annotations"]]
    frame = frame.dropna().drop_duplicates(["id", "user_name"])
    votes = (frame["answer"] == "Keep this Galaxy").groupby(frame["id"]).agg(["mean", "size"])
    return votes[votes["size"] >= 10]
