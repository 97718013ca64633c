"""Folders that commit 6eba3b8 wrote open whole, and resume to the results that it gave.

Each finished folder has what that commit printed, in printed.txt.
"""

import csv
import shutil
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

import jaxbreg as jb
from jaxbreg.cli import study as command
from jaxbreg.cli.main import main

STORED = Path(__file__).parents[1] / "stored"


def draw(key, shift):
    x, y = jax.random.normal(key, (2, 20))
    return x, y + shift


def long_draw(key):
    x, y = jax.random.normal(key, (2, 300))
    return x, y + 1


def numpy_draw(key, shift):
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    return rng.normal(0, 1, 20), rng.normal(shift, 1, 20)


def gap(x, y):
    return y.mean() - x.mean()


def fussy(x, y):
    if x[0] > 0.5:
        raise ValueError('too large, "by far"')
    return gap(x, y)


def fields(path):
    """Every field in the file, as a number where it is one."""

    def value(text):
        try:
            return float(text)
        except ValueError:
            return text

    return [value(text) for row in csv.reader(path.read_text().splitlines()) for text in row]


def assert_same_files(folder, finished):
    for name in "replicates.csv", "summary.csv":
        stored = fields(finished / name)
        expected = [pytest.approx(v, rel=1e-5) if isinstance(v, float) else v for v in stored]
        assert fields(folder / name) == expected


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("study_config", "auto"),
        ("study_model_free", "auto"),
        pytest.param("study_config_stopped", "auto", marks=pytest.mark.slow),
        pytest.param("study_config_stopped", "gpu", marks=pytest.mark.slow),
    ],
)
def test_the_folder_of_a_config(name, strategy, tmp_path, capsys, monkeypatch):
    finished, folder = STORED / name.removesuffix("_stopped"), tmp_path / "out"
    shutil.copytree(STORED / name, folder)
    if name != "study_config":
        monkeypatch.setattr(command, "_plot_errors", lambda *_: None)
    options = ["--out", str(folder), "--strategy", strategy]
    assert main(["study", str(folder / "config.toml"), *options]) == 0
    assert capsys.readouterr().out == (finished / "printed.txt").read_text()
    assert_same_files(folder, finished)
    assert (folder / "errors.png").exists() == (name == "study_config")
    (kept,) = (STORED / name).glob("replicates.*")
    assert (folder / "replicates.csv").read_text().startswith(kept.read_text())


@pytest.mark.parametrize(
    ("name", "missing"),
    [("study_python", []), ("study_python", ["checksums.txt"]), ("study_python_stopped", [])],
)
def test_the_folder_of_a_study_in_python(name, missing, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / "out", ignore=lambda *_: missing)
    estimators = {
        "=gap": lambda x, y: (gap(x, y), (gap(x, y) - 0.3, gap(x, y) + 0.3)),
        "fit": lambda x, y: jb.fit(jb.KullbackLeibler(), jb.Gaussian(), y).theta["mu"],
        "fussy": fussy,
        "test": stats.ttest_ind,
    }
    result = jb.study(
        lambda key, source, shift: source(key, shift),
        estimators,
        grid={"source": [draw, numpy_draw], "shift": {"none": 0, "some": 0.5}},
        truth=lambda source, shift: shift,
        replicates=4,
        seed=3,
        out=folder,
    )
    assert f"{result}\n{result.to_latex()}" == (STORED / "study_python/printed.txt").read_text()
    assert_same_files(folder, STORED / "study_python")


def test_a_finished_study_opens_though_this_release_estimates_otherwise(tmp_path):
    folder = shutil.copytree(STORED / "study_python_model_free", tmp_path / "out")
    estimators = {"l1": jb.l1_distance, "test": jb.two_sample_test}
    run = partial(jb.study, long_draw, estimators, truth=0.766, replicates=3, out=folder)
    with pytest.warns(UserWarning, match=r"from jaxbreg 0\.1\.0.*stored results") as caught:
        result = run()
    assert caught[0].filename == __file__
    assert str(result) == (folder / "printed.txt").read_text()
    assert_same_files(folder, STORED / "study_python_model_free")

    # A stopped study would mix the estimates of two releases.
    (folder / "replicates.csv").rename(folder / "replicates.partial")
    with pytest.raises(ValueError, match=r"from jaxbreg 0\.1\.0.*Choose a new out="):
        run()
