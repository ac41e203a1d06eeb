"""The benchmarks' inputs. All are simulated, from seeds that nothing else uses, and made once."""

import os
import shutil

import numpy as np
import tables
from astropy.table import Table

import hetdex_cnn
from benchmarks.harness import WORK
from hetdex_cnn.synthetic import files
from hetdex_cnn.synthetic.ifu import IFU_SLOT
from hetdex_cnn.tableio.write import write_table

#: The survey has 30 million detections in about 6,500 shots.
PER_SHOT = 4600
#: Copies of a simulated shot's six images that make the 936 of a real shot.
COPIES = 156
FIRST_ID, FIRST_SHOT = 5_000_000_001, 20200101001


def made_once(path, make):
    if not path.exists():
        partial = path.with_name(f"partial-{path.name}")
        make(partial)
        partial.rename(path)
    return path


def simulation(seed, **settings):
    root = WORK / "_".join(["simulation", str(seed), *(f"{k}{v}" for k, v in settings.items())])
    return root if root.exists() else hetdex_cnn.simulate(root, seed=seed, **settings).root


def small_survey():
    return simulation(3011, shots=6)


def _moved(rows, slot):
    """The same rows, on another IFU."""
    rows = rows.copy()
    for name in {"multiframe", "fiber_id"} & set(rows.dtype.names):
        rows[name] = np.char.replace(rows[name], b"_%03d_073" % IFU_SLOT, b"_%03d_073" % slot)
    return rows


def _new(path):
    h5 = tables.open_file(path, "w", node_cache_slots=1024)
    h5.root._v_attrs.hetdex_cnn_simulated = np.int8(1)
    return h5


def real_size_shot():
    """18 GB, with a real shot's 936 images and 104,832 fibres, written in the survey's order."""

    def make(path):
        with (
            tables.open_file(small_survey() / "hdr3/reduction/data/20200101v001.h5") as old,
            _new(path) as new,
        ):
            old.root.Shot.copy(new.root)
            parts = {
                new.create_table(
                    "/Data", t.name, t.dtype, chunkshape=t.chunkshape, createparents=True
                ): t.read()
                for t in old.root.Data._f_iter_nodes("Table")
            }
            for slot, image in np.ndindex(COPIES, 6):
                for table, rows in parts.items():
                    table.append(_moved(np.split(rows, 6)[image], slot))
            for table in parts:
                table.cols.multiframe.create_csindex()

    return made_once(WORK / "shot.h5", make)


def survey(shots, per_shot=PER_SHOT):
    """A detection file, where hetdex_api finds it. Each of its shots is a link to `real_size_shot`."""

    def make(root):
        data, rng = root / "hdr2.1/reduction/data", np.random.default_rng(shots)
        shutil.rmtree(root, ignore_errors=True)
        data.mkdir(parents=True)
        (root / "hdr2.1/detect").mkdir()
        with tables.open_file(small_survey() / "hdr3/detect/detect_hdr3.h5") as old:
            lines, fibers = old.root.Detections.read_where(f"shotid == {FIRST_SHOT}"), old.root.Fibers.read()
        own = [fibers[fibers["detectid"] == detectid] for detectid in lines["detectid"]]
        with _new(root / "hdr2.1/detect/detect_hdr2.1.h5") as h5:
            detections = h5.create_table("/", "Detections", lines.dtype, chunkshape=1069)
            fiber_table = h5.create_table("/", "Fibers", fibers.dtype, chunkshape=3084)
            for number in range(shots):
                shotid = FIRST_SHOT + 1000 * (number // 900) + number % 900
                os.symlink(real_size_shot(), data / f"{shotid // 1000}v{shotid % 1000:03}.h5")
                slots, picks = np.divmod(np.sort(rng.permutation(COPIES * len(lines))[:per_shot]), len(lines))
                rows = lines[picks]
                rows["detectid"], rows["shotid"] = FIRST_ID + number * per_shot + np.arange(per_shot), shotid
                groups = [np.concatenate([own[i] for i in picks[slots == s]]) for s in np.unique(slots)]
                theirs = np.concatenate([_moved(g, s) for g, s in zip(groups, np.unique(slots), strict=True)])
                theirs["detectid"] = rows["detectid"].repeat([len(own[i]) for i in picks])
                detections.append(rows)
                fiber_table.append(theirs)
            for column in (detections.cols.detectid, detections.cols.shotid, fiber_table.cols.detectid):
                column.create_csindex()

    return made_once(WORK / f"survey_{shots}x{per_shot}", make) / "hdr2.1/detect/detect_hdr2.1.h5"


def long_detection_file(n):
    """``/Detections`` alone, in the survey's row type, with both indexes."""

    def make(path):
        with _new(path) as h5:
            table = h5.create_table("/", "Detections", files.DETECTIONS, chunkshape=1069, expectedrows=n)
            for start in range(0, n, 500_000):
                number = np.arange(start, min(n, start + 500_000))
                values = {"detectid": FIRST_ID + number, "shotid": FIRST_SHOT + number // PER_SHOT, "sn": 5}
                table.append(files.rows_of(files.DETECTIONS, len(number), values))
            table.cols.detectid.create_csindex()
            table.cols.shotid.create_csindex()

    return made_once(WORK / f"detections_{n}.h5", make)


def long_catalog(n):
    """A source catalog of ``n`` rows, drawn from the 90,000 of `probabilities.pool`, and its scores."""
    from benchmarks.probabilities import as_catalog, pool

    def make(folder):
        folder.mkdir(exist_ok=True)
        rows, rng = pool(), np.random.default_rng(n)
        rows = rows[rows["source_type"] != b"star"]
        long = as_catalog(np.resize(rows, n), "synthetic")
        long.remove_columns([name for name in ("label", "family", "seeing") if name in long.colnames])
        long["multiframe"] = np.resize(rows["multiframe"], n)
        long["detectid"] = FIRST_ID + np.arange(n)
        long["shotid"] = FIRST_SHOT + np.arange(n) // 250
        long["ra"][2000:] = rng.uniform(0, 360, n - 2000)
        write_table(long["detectid", "cnn_score"], folder / "scores.fits")
        long.remove_column("cnn_score")
        long.meta = {"simulated": True}
        write_table(long, folder / "catalog.fits")
        voted = rng.permutation(n)[: n // 8]
        votes = Table({"detectid": FIRST_ID + voted, "dee_prob": rng.random(len(voted))})
        votes.write(folder / "votes.fits", overwrite=True)

    return made_once(WORK / f"catalog_{n}", make)
