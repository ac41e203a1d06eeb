"""A simulated survey's files, written again as another program might write them."""

import h5py
import numpy as np

#: The columns that the recipe reads. The others, and every other table, attribute and index, are left out.
SHOT_COLUMNS = {
    "Shot": "structaz pa fwhm_virus",
    "Data/FiberIndex": "fibidx expnum dec ra fiber_id multiframe",
    "Data/Fibers": "wavelength calfibe sky_subtracted multiframe fiber_to_fiber calfib sky_spectrum trace",
    "Data/Images": "clean_image expnum multiframe",
}
DETECTION_COLUMNS = {
    "Detections": "linewidth flux sn wave dec ra shotid detectid",
    "Fibers": "weight wavein fibnum expnum fiber_id multiframe detectid",
}


def read_columns(path, columns):
    """Each table of ``columns`` as a dict of arrays."""
    with h5py.File(path) as h5:
        whole = {where: h5[where][:] for where in columns}
    return {where: {name: whole[where][name].copy() for name in columns[where].split()} for where in columns}


def write_tables(path, contents, **options):
    """Write what `read_columns` gives, with h5py. ``options`` are those of its ``create_dataset``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as h5:
        for where, columns in contents.items():
            kinds = [(name, values.dtype, values.shape[1:]) for name, values in columns.items()]
            rows = np.empty(len(next(iter(columns.values()))), kinds)
            for name, values in columns.items():
                rows[name] = values
            h5.create_dataset(where, data=rows, **options)


def take_rows(shot, fibers, images):
    """The shot with these rows of its fibres and images."""
    rows = {"Shot": slice(None), "Data/FiberIndex": fibers, "Data/Fibers": fibers, "Data/Images": images}
    return {where: {name: values[rows[where]] for name, values in shot[where].items()} for where in shot}
