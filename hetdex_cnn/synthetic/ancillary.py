"""What the world knows of simulated candidates: a source catalog, other surveys' redshifts, and votes."""

from __future__ import annotations

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Table, vstack
from scipy.special import expit

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.provenance import SIMULATED_MARK
from hetdex_cnn.labels.counting import KEEP, THROWBACK, WORKFLOW
from hetdex_cnn.survey.constants import redshift
from hetdex_cnn.synthetic.sources import OII
from hetdex_cnn.tableio.write import write_table

_MEASURED = ["detectid", "shotid", "ra", "dec", "wave", "sn", "chi2", "chi2fib", "flux", "flux_err"]
_MEASURED += ["flux_noise_1sigma", "linewidth", "continuum", "continuum_err", "apcor", "weight", "multiframe"]
#: Narrow-band filters near those of SILVERRUSH and ODIN: centre and FWHM, Å.
_FILTERS = {"NB387": (3863, 55), "N419": (4193, 75), "N501": (5014, 76), "NB527": (5260, 79)}
_EXPORT_COLUMNS = (
    "classification_id user_name user_id user_ip workflow_id workflow_name workflow_version created_at "
    "gold_standard expert metadata annotations subject_data subject_ids"
)
#: As in the survey, the volunteers have seen only a part of it.
_VOTED_SHARE, _MOST_VOTED = 0.7, 20_000


def write_tables(folder: Path, candidates: Table, record: dict[str, Any], rng: np.random.Generator) -> None:
    """Everything but the pixels. ``candidates`` holds each candidate's measurements and truth."""
    truth = candidates["detectid", "label", "sn", "family", "shotid", "wave", "true_flux", "seeing"]
    tables = {
        "truth.fits": truth,
        "source_catalog.fits": _source_catalog(candidates, rng),
        **_other_surveys(candidates, rng),
    }
    for name, table in tables.items():
        table.meta = dict(record)
        write_table(table, folder / name)
    _write_export(folder / "classifications.csv", candidates, rng)


def _source_catalog(candidates: Table, rng: np.random.Generator) -> Table:
    n = len(candidates)
    family, wave = np.asarray(candidates["family"]), np.asarray(candidates["wave"])
    catalog = candidates[_MEASURED]
    oii = (family == b"oii") & (rng.random(n) < 0.97)
    agn = (family == b"lae") & (np.asarray(candidates["linewidth"]) > 6) & (rng.random(n) < 0.3)
    catalog["source_type"] = np.where(oii, b"oii", np.where(agn, b"agn", b"lae")).astype("S4")
    catalog["z_hetdex"] = np.where(oii, wave / OII - 1, redshift(wave)).astype("f4")
    catalog["agn_flag"] = np.where(agn, 1, -1)
    catalog["selected_det"] = rng.random(n) < 0.98
    masked = (np.abs(catalog["wave"] - 3545) <= 11) | (catalog["wave"] < 3510) | (catalog["apcor"] < 0.45)
    catalog["flag_best"] = (~masked & (catalog["linewidth"] >= 1.7)).astype(np.int16)
    catalog["gmag"] = np.where(oii, rng.normal(22.5, 1, n), rng.normal(25.3, 0.6, n)).astype("f4")
    # ELiXer tells Lyman-alpha from [O II]; it is little help against noise.
    catalog["plya_classification"] = expit(
        rng.normal(np.where(oii, -2, 1.6 + 0.4 * candidates["label"]), 1)
    ).astype("f4")
    stars = catalog[rng.permutation(n)[: n // 30]]
    stars["detectid"] = stars["detectid"] // 10**9 * 10**9 + 90_000_000 + np.arange(len(stars))
    stars["dec"] += 0.02
    for name in ("wave", "sn", "chi2", "flux", "flux_err", "linewidth", "plya_classification"):
        stars[name][:] = -999
    for name, value in {"source_type": b"star", "z_hetdex": 0, "gmag": 19, "agn_flag": -1}.items():
        stars[name][:] = value
    catalog = vstack([catalog, stars])
    catalog["source_id"] = 501 * 10**10 + np.arange(len(catalog))
    return catalog


def _other_surveys(candidates: Table, rng: np.random.Generator) -> dict[str, Table]:
    n = len(candidates)
    lae = np.asarray(candidates["family"]) == b"lae"
    real = candidates["label"] == 1
    z = redshift(np.asarray(candidates["wave"]))

    def counterparts(has_one: Array, **columns: Array) -> Table:
        """Those that have one, a little off in position, and a tenth as many unrelated objects."""
        rows = np.r_[np.flatnonzero(has_one), rng.integers(max(n, 1), size=has_one.sum() // 10)]
        scatter = np.where(np.arange(len(rows)) < has_one.sum(), 0.35, 20) / 3600
        place = {name: candidates[name][rows] + rng.normal(0, scatter) for name in ("ra", "dec")}
        return Table({**place, **{name: values[rows] for name, values in columns.items()}})

    centres, widths = np.array(list(_FILTERS.values()), float).T
    nearest = np.abs(np.asarray(candidates["wave"])[:, None] - centres).argmin(axis=1)
    in_band = np.abs(candidates["wave"] - centres[nearest]) < 0.6 * widths[nearest]
    band = {
        "filter": np.array(list(_FILTERS), "S")[nearest],
        "center": centres[nearest],
        "fwhm": widths[nearest],
    }
    inspected = rng.random(n) < 0.25
    verdict = np.where(real, 4.0, np.where(candidates["family"] == "noise", 2.2, 0.0)) + rng.normal(0, 0.8, n)
    vis_class = np.where(verdict < 0.5, -1, np.rint(verdict).clip(1, 5)).astype(int)
    team = Table({"detectid": candidates["detectid"], "vis_class": vis_class, "flag": np.ones(n, int)})
    return {
        "specz.fits": counterparts(lae & (rng.random(n) < 0.12), z=z + rng.normal(0, 0.003, n)),
        "photoz.fits": counterparts(lae & (rng.random(n) < 0.3), z=z + rng.normal(0, 0.025, n) * (1 + z)),
        "narrowband.fits": counterparts(lae & in_band & (rng.random(n) < 0.8), **band),
        "repeats.txt": candidates[["detectid"]][lae & (rng.random(n) < 0.12)],
        "confirmed.txt": candidates["detectid", "sn", "wave"][lae & (rng.random(n) < 0.2)],
        "team_labels.txt": team[inspected],
    }


def _write_export(path: Path, candidates: Table, rng: np.random.Generator) -> None:
    """Volunteers see the single fibres and the imaging too, so they know a little more than S/N tells."""
    n = len(candidates)
    appeal = np.where(candidates["label"] == 1, 0.7, np.where(candidates["family"] == "noise", -1.5, -3.0))
    keep = expit(appeal + 3 * np.log(np.minimum(candidates["sn"], 12) / 5) + rng.normal(0, 1, n))
    subjects = np.flatnonzero(rng.random(n) < min(_VOTED_SHARE, _MOST_VOTED / max(n, 1)))
    subject = np.repeat(subjects, rng.integers(9, 17, len(subjects)))
    user, draw = rng.integers(1, 2000, len(subject)), rng.random(len(subject))
    answers = np.where(rng.random(len(subject)) < keep[subject], KEEP, THROWBACK)
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*_EXPORT_COLUMNS.split(), SIMULATED_MARK])
        for i, (row, who, chance, answer) in enumerate(zip(subject, user, draw, answers, strict=True)):
            name, number = (f"not-logged-in-{who:08x}", "") if who % 10 == 0 else (f"simulated-{who}", who)
            workflow = (2, "Nearby VS Distant") if chance > 0.99 else (1, WORKFLOW)
            task = [{"task": "T0", "task_label": "Is it real?", "value": None if chance < 0.005 else answer}]
            data = {str(row + 1): {"retired": None, "detectid": str(candidates["detectid"][row])}}
            when = "2024-01-01 00:00:00 UTC"
            writer.writerow(
                [i + 1, name, number, f"{who:08x}", *workflow, 1.1, when, "", "", "{}"]
                + [json.dumps(task), json.dumps(data), row + 1, 1]
            )
