"""Every option of every command reaches the library, under a keyword that the library takes."""

import inspect
import typing

import click
import numpy as np
import pytest
import tables
from astropy.table import Table

import hetdex_cnn
from hetdex_cnn.cli.main import COMMANDS, cli
from hetdex_cnn.labels import votes

#: The commands whose library call has another name.
CALLS = {
    "cutouts": "write_cutouts",
    "dee": "dee_table",
    "fetch-model": "fetch_model",
    "label": "make_labels",
    "release": "make_release",
    "score": "write_scores",
}
#: What the command itself acts on.
NOT_PASSED_ON = {"quiet", "as_json", "json"}
#: A value for the options that parse their own.
VALUES = {"settings": "dropout=0.25", "columns": "ra=RA_J2000", "narrowband": "nb.fits:4000:80"}


class Called(Exception):
    """Ends a command at its library call."""


def sample_words(parameter):
    """The words that give a parameter a value other than its default."""
    if isinstance(parameter, click.Option) and parameter.is_flag:
        return [(parameter.secondary_opts if parameter.default is True else parameter.opts)[0]]
    if isinstance(parameter.type, click.Choice):
        value = next(str(choice) for choice in reversed(parameter.type.choices))
    elif isinstance(parameter.type, click.types.FloatParamType):
        value = "0.375"
    else:
        value = VALUES.get(parameter.name, "7")
    flag = parameter.opts[:1] if isinstance(parameter, click.Option) else []
    return [*flag, *[value] * max(1, parameter.nargs)]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_option_changes_one_argument_of_the_library_call(name, monkeypatch):
    owner, call = (votes, "count") if name == "votes" else (hetdex_cnn, CALLS.get(name, name))
    signature = inspect.signature(real := getattr(owner, call))

    def spy(*arguments, **keywords):
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        given = dict(bound.arguments)
        for parameter in signature.parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                (keys,) = typing.get_args(eval(parameter.annotation, inspect.unwrap(real).__globals__))
                assert given[parameter.name].keys() <= keys.__annotations__.keys()
                given |= given.pop(parameter.name)
        raise Called({key: value for key, value in given.items() if key != "progress"})

    monkeypatch.setattr(owner, call, spy)
    command = cli.get_command(None, name)
    needed = [p for p in command.params if p.required or isinstance(p, click.Argument)]

    def arguments_with(*parameters):
        words = [word for parameter in (*needed, *parameters) for word in sample_words(parameter)]
        with pytest.raises(Called) as called:
            cli.main([name, *(["catalog.fits"] if name == "check" else []), *words], standalone_mode=False)
        return called.value.args[0]

    if name == "check":  # its ids are either arguments or --dets
        needed = []
    usual = arguments_with()
    for option in command.params:
        if isinstance(option, click.Option) and option not in needed and option.name not in NOT_PASSED_ON:
            changed = [key for key, value in arguments_with(option).items() if value != usual.get(key)]
            assert changed in ([option.name], ["selection"]), option.opts


def test_cutouts_of_another_size(run, original, tmp_path):
    words = ["cutouts", original, "--where", "detectid < 3000000004", "-j", 1]
    run(*words, "-o", tmp_path / "usual.h5")
    run(*words, "-o", tmp_path / "small.h5", "-dx", 32, "-dy", 5)
    with tables.open_file(tmp_path / "usual.h5") as usual, tables.open_file(tmp_path / "small.h5") as small:
        expected = usual.root.FiberImages.col("im_sum")[:, 2:7, 34:66]
        assert expected.any() and np.array_equal(small.root.FiberImages.col("im_sum"), expected)


def test_the_fewest_votes(run, survey, tmp_path):
    def counts(*options):
        run("votes", survey / "classifications.csv", "-o", tmp_path / "votes.fits", "--overwrite", *options)
        return Table.read(tmp_path / "votes.fits")["n_votes"]

    every = counts("--min-votes", 1)
    most = int(every.max())
    assert every.min() < most and counts("--min-votes", most).tolist() == [most] * (every == most).sum()
