"""Saved estimators."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg.saving import archive as saving

STORED = Path(__file__).parents[1] / "stored/saved_format_1"
POINTS = {"v": [-1.0, 0.5, None, 2.0], "kind": ["a", "b", None, "new"]}


def each_kind():
    """One of every sort of fit, with every sort of term."""
    rng = np.random.default_rng(0)
    x, y = (
        pd.DataFrame({"v": rng.normal(side, 1, 300), "kind": rng.choice([*"abc"], 300, p=law)})
        for side, law in enumerate([[0.6, 0.1, 0.3], [0.35, 0.5, 0.15]])
    )
    x.loc[:30, "v"] = np.nan
    one = {"columns": ["kind"]}
    return {
        "default": jb.density_ratio(x, y),
        "shapes": jb.density_ratio(
            pd.concat([y[["v"]].abs(), y[["v"]][:80] * 0 - 1]), y[["v"]] * 3
        ),
        "rulsif": jb.density_ratio(x, y, method="rulsif"),
        "model": jb.density_ratio(x, y, model=jb.ExpQuadraticRatio(), **one),
        "difference": jb.density_difference(x, y),
        "kde": jb.kde(x[:50], kernel="laplace"),
        "bounded": jb.kde(x[:50], bounds={"v": (-5, None)}, bandwidth=0.1 + 0.2 * np.eye(3)),
        "pole": jb.kde(y[["v"]] ** 2, bounds=(0, None)),
        "penalised": jb.penalised_density(y[["v"]], penalty=1e-3),
    }


@pytest.mark.slow
def test_another_process_gets_identical_output(tmp_path):
    fits = each_kind()
    for name, fitted in fits.items():
        jb.save(fitted, tmp_path / name)
    program = f"""
import json, pathlib, pandas, jaxbreg as jb
loaded = {{path.name: jb.load(path) for path in pathlib.Path().iterdir()}}
print(json.dumps({{name: [str(f), *f(pandas.DataFrame({POINTS}))] for name, f in loaded.items()}}))
"""
    found = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path))
    assert found == {name: [str(f), *f(pd.DataFrame(POINTS))] for name, f in fits.items()}


def test_files_of_format_one_open():
    expected = json.loads((STORED / "values.json").read_text())
    assert len(expected) == 12
    for name, values in expected.items():
        assert jb.load(STORED / f"{name}.npz")(pd.DataFrame(POINTS)) == approx(values)


@pytest.mark.parametrize("number", [2, 3, 4])
def test_files_of_later_formats_open(number):
    folder = STORED.with_name(f"saved_format_{number}")
    for name, values in json.loads((folder / "values.json").read_text()).items():
        assert jb.load(folder / f"{name}.npz")(pd.DataFrame(POINTS)) == approx(values, rel=1e-9)


def test_a_density_keeps_its_bounds_and_correlations(rng, tmp_path):
    x, at = rng.random((50, 2)), rng.normal(0.5, 0.5, (20, 2))
    fitted = jb.kde(x, bandwidth=[[0.1, 0.05], [0.05, 0.2]], bounds=[(None, 1), (0, 1)])
    jb.save(fitted, tmp_path / "kde")
    loaded = jb.load(tmp_path / "kde")
    assert str(loaded) == str(fitted)
    assert loaded.log(at).tolist() == fitted.log(at).tolist()
    assert loaded(at, "fft").tolist() == fitted(at, "fft").tolist()


@pytest.mark.parametrize("name", ["mixes", "outliers", "ranks"])
def test_each_term_of_format_one_keeps_its_values(name):
    folder = STORED.with_name("saved_format_1_terms")
    expected = json.loads((folder / "values.json").read_text())[name]
    ratio = jb.load(folder / f"{name}.npz")
    assert ratio.log(expected["points"]) == approx(expected["logs"], abs=1e-9)
    assert ratio.method == expected["method"]


def test_the_reading_of_text_is_saved(tmp_path):
    days = pd.Series(pd.date_range("1931-01-01", periods=200))
    jb.save(fitted := jb.kde(days.dt.strftime("%d/%m/%Y")), tmp_path / "kde")
    expected = fitted([pd.Timestamp("1931-02-01")])
    assert expected[0] > 0
    assert jb.load(tmp_path / "kde")(["01/02/31"]) == approx(expected, rel=1e-9, abs=0)


def test_damaged_and_newer_files_are_named(pair, tmp_path, monkeypatch):
    path = tmp_path / "kde"
    jb.save(jb.kde(pair[0]), path)
    whole = path.read_bytes()
    for damaged in b"", whole[:-200], whole[:5000] + b"!" + whole[5001:]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            jb.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(saving, "FORMAT", saving.FORMAT + 1)
        jb.save(jb.kde(pair[0]), path)
    with pytest.raises(ValueError, match="needs a newer jaxbreg"):
        jb.load(path)


@pytest.mark.parametrize("step", [97, pytest.param(1, marks=pytest.mark.slow)])
def test_no_flipped_bit_loads_as_other_values(step, rng, tmp_path):
    """The rows are longer than a zip's buffer, which would otherwise check them by chance."""
    path = tmp_path / "kde"
    jb.save(fitted := jb.kde(rng.normal(size=2000), bandwidth=0.3), path)
    whole, leaves = path.read_bytes(), jax.tree.leaves(fitted)
    headers = [found.start() for found in re.finditer(b"PK\x03\x04|PK\x01\x02|PK\x05\x06", whole)]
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


def test_code_is_not_saved_and_the_old_file_stays(pair, tmp_path):
    path = tmp_path / "ratio"
    path.write_text("old")
    with pytest.raises(TypeError, match="holds no code"):
        jb.save(jb.density_ratio(*pair, model=jb.RatioModel(lambda t, x: t * (x - 0.5), 0.0)), path)
    assert [one.read_text() for one in tmp_path.iterdir()] == ["old"]
