"""Saved fits, and the files that each release wrote."""

import dataclasses
import itertools
import json
import re
import zipfile

import jax
import numpy as np
import pytest
from helpers import approx
from write_stored import STORED, cases, observed, points_of

import jaxbreg as jb
from jaxbreg.saving import archive as saving

FILES = sorted(STORED.glob("saved_format_*/*.npz"))


def name_of(path):
    return f"{path.parent.name[-1]}-{path.stem}"


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_no_stored_file_is_lost():
    for number in 1, 4, 5:
        names = {path.stem for path in STORED.glob(f"saved_format_{number}/*.npz")}
        assert names == set(cases(number))


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_a_stored_file_gives_what_its_release_gave(path):
    stored = json.loads(path.with_suffix(".json").read_text())
    seen = observed(jb.load(path), points_of(stored["points"]))
    for name, expected in stored["observed"].items():
        if name in ("values", "logs"):
            # A density far from its rows is rounding error, so the largest value sets the scale.
            scale = np.abs(expected).max() if name == "values" else 1
            assert seen[name] == approx(expected, rel=1e-9, abs=1e-11 * scale)
        else:
            assert seen[name] == expected


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_saving_what_was_loaded_writes_the_same_file(path, tmp_path):
    """If this fails for today's format, a change to the code has changed users' files."""
    if path.parent.name != f"saved_format_{saving.FORMAT}":
        jb.save(jb.load(path), path := tmp_path / "converted")
    jb.save(jb.load(path), tmp_path / "again")
    assert contents(tmp_path / "again") == contents(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["terms_mixes", "terms_rows", "rulsif_table", "lsdd", "kde_table", "kde_pole"]
)
def test_a_new_fit_loads_with_identical_output(name, tmp_path):
    fit, points = cases(saving.FORMAT)[name]
    jb.save(fitted := fit(), tmp_path / name)
    assert observed(jb.load(tmp_path / name), points) == observed(fitted, points)


@pytest.mark.slow
def test_the_model_of_a_kernel_fit_is_saved(pair, tmp_path):
    fit = jb.kernel_fit(jb.Logistic(), *pair, key=jax.random.key(0))
    jb.save(jb.density_ratio(*pair, model=fit.model, penalty=fit.model.penalty), tmp_path / "ratio")
    at = np.linspace(-2, 3, 6)
    assert jb.load(tmp_path / "ratio")(at) == approx(fit.predict(at), rel=1e-3)


def test_damaged_and_newer_files_are_named(pair, tmp_path, monkeypatch):
    path = tmp_path / "kde"
    jb.save(jb.kde(pair[0], bandwidth=0.3), path)
    whole = path.read_bytes()
    for damaged in b"", whole[:-200], whole[:5000] + b"!" + whole[5001:]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            jb.load(path)
    for number, release in (saving.FORMAT + 1, "a newer"), (3, "an unreleased"):
        with monkeypatch.context() as patch:
            patch.setattr(saving, "FORMAT", number)
            jb.save(jb.kde(pair[0], bandwidth=0.3), path)
        with pytest.raises(ValueError, match=f"needs {release} jaxbreg"):
            jb.load(path)


@pytest.mark.parametrize("step", [97, pytest.param(1, marks=pytest.mark.slow)])
def test_no_flipped_bit_loads_as_other_values(step, rng, tmp_path):
    """The rows are longer than a zip's buffer, which would otherwise check them by chance."""
    path = tmp_path / "kde"
    jb.save(fitted := jb.kde(rng.normal(size=2000), bandwidth=0.3), path)
    whole, leaves = path.read_bytes(), jax.tree.leaves(fitted)
    headers = [match.start() for match in re.finditer(b"PK\x03\x04|PK\x01\x02|PK\x05\x06", whole)]
    places = {start + offset for start in headers for offset in range(140)}
    places = sorted(places & set(range(len(whole))) | set(range(0, len(whole), 500)))
    messages = set()
    for place, bit in list(itertools.product(places, range(8)))[::step]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        try:
            loaded = jb.load(path)
        except ValueError as error:
            messages.add(str(error).partition(",")[0])
        else:  # the bit was in a part of the zip that is not read, such as a date
            np.testing.assert_equal(jax.tree.leaves(loaded), leaves)
    assert messages == {f"{path} is damaged"}


def test_code_is_not_saved_and_the_old_file_stays(tmp_path):
    path = tmp_path / "ratio"
    path.write_text("old")
    ratio = jb.load(STORED / "saved_format_4/quadratic.npz")
    subclass = type("Mine", (jb.ExpQuadraticRatio,), {})
    for model in jb.RatioModel(lambda t, x: t * (x - 0.5), 0.0), subclass():
        function = dataclasses.replace(ratio.function, model=model)
        with pytest.raises(TypeError, match="holds no code"):
            jb.save(dataclasses.replace(ratio, function=function), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
