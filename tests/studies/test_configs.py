"""`jaxbreg study`, as a user runs it."""

import csv
import json
import tomllib
from collections import defaultdict
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg.cli import study as command
from jaxbreg.cli.main import main
from jaxbreg.config import Entry
from jaxbreg.studies import plan
from jaxbreg.studies.configs import kept
from jaxbreg.studies.configs.design import Design, setting_keys
from jaxbreg.studies.draws import Draws

ROOT = Path(__file__).parents[2]
SMALL = """
replicates = 7
sizes = [300]
outliers = [0, 5]
p = { law = "t", df = 5 }
q = { law = "normal", mean = 1 }
outlier = { law = "uniform", low = 50, high = 60 }
estimators = [{ name = "ratio_power", alpha = 0.1 }, { name = "separate_power", alpha = 1 }]
"""


def study(text, folder, out="out"):
    (folder / "study.toml").write_text(text, encoding="utf-8")
    return main(["study", str(folder / "study.toml"), "--out", str(folder / out)])


def padded_draw(design, n, outliers, replicates, strategy="auto"):
    keys = setting_keys(design.seed, n, outliers)
    draws = Draws(
        design.arguments(strategy)["draw"], {"n": n, "outliers": outliers}, keys, strategy
    )
    return draws.draw(replicates).stacked


def draw(design, n, outliers, replicates):
    samples = padded_draw(design, n, outliers, replicates)
    return [np.asarray(s.points)[:, np.asarray(s.given_weights[0])] for s in samples]


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def cell(row):
    return row["estimator"], row["alpha"], row["n"], row["outliers"]


@pytest.mark.slow
def test_table_one(tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(plan, "called")  # every estimator must run in batches
    assert main(["study", "table1", "--out", str(tmp_path)]) == 0
    paper = {cell(row): row for row in rows(ROOT / "jaxbreg/studies/configs/paper_table1.csv")}
    summary = {cell(row): row for row in rows(tmp_path / "summary.csv")}
    assert summary.keys() == paper.keys()
    assert len(summary) == 112
    failures = defaultdict(list)
    for (name, alpha, n, outliers), theirs in paper.items():
        ours = summary[name, alpha, n, outliers]
        assert list(ours) == [*theirs, "failed"]
        if name.startswith("difference_power") or (name, outliers) == ("ratio_power", "0"):
            # Both means are of 100 replicates.
            standard_error = np.hypot(float(ours["sd_error"]), float(theirs["sd_error"])) / 10
            assert abs(float(ours["mean_error"]) - float(theirs["mean_error"])) < 4 * standard_error
            failures[name, alpha, outliers].append(int(ours["failed"]))
    assert len(failures) == 17
    assert max(map(np.mean, failures.values())) <= 2

    # The study shares one compiled solver between scores, which must change nothing.
    design = Design.parse(Entry.read(tmp_path / "config.toml"))
    replicates = rows(tmp_path / "replicates.csv")
    assert len(replicates) == 11_200
    stored = next(row for row in replicates if cell(row) == ("difference_power", "3", "1000", "0"))
    (x,), (y,) = draw(design, 1000, 0, range(1))
    alone = jb.fit(jb.DensityPower(3), jb.GaussianDifference(), x, y)
    assert float(stored["l1"]) == approx(alone.l1)
    assert all((row["l1"] != "") == (row["status"] in ("converged", "ridge")) for row in replicates)

    assert json.loads((tmp_path / "run.json").read_text())["true_l1"] == approx(0.765849845096)
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    assert "0.033 (0.028)" in capsys.readouterr().out


@pytest.mark.slow
def test_summary_follows_from_the_replicates_however_they_are_chunked(
    tmp_path, monkeypatch, capsys
):
    assert study(SMALL, tmp_path) == 0
    assert "paper" not in capsys.readouterr().out
    monkeypatch.setattr(plan, "BLOCK_BYTES_A_CORE", 5600)
    assert study(SMALL.replace("[300]", "[50, 300]"), tmp_path, "other") == 0
    replicates, chunked = (rows(tmp_path / out / "replicates.csv") for out in ("out", "other"))
    assert all(row in chunked for row in replicates)

    truth = json.loads((tmp_path / "out/run.json").read_text())["true_l1"]
    for row in rows(tmp_path / "other/summary.csv"):
        l1 = np.array([float(fit["l1"]) for fit in chunked if cell(fit) == cell(row) and fit["l1"]])
        assert int(row["failed"]) == 7 - len(l1)
        if len(l1) > 1:
            errors = abs(1 - l1 / truth)
            stored = float(row["mean_error"]), float(row["sd_error"])
            assert stored == approx([errors.mean(), errors.std(ddof=1)], rel=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("replicates", "replicate", "`replicate` is not a known key. Did you mean replicates?"),
        ("replicates = 7", "", "`replicates` is missing"),
        ("= 7", "= true", "`replicates` must be a whole number"),
        ("[300]", "[300, -1]", "`sizes[1]` must be"),
        ("[300]", "[300, 300]", "`sizes` lists the same thing twice"),
        ("[300]", "[]", "`sizes` is empty"),
        ("df = 5", "df = 0", "`p.df` must be positive"),
        ("mean = 1", 'mean = "1"', "`q.mean` must be a finite number"),
        ('"normal"', '"gauss"', "`q.law` cannot be 'gauss'"),
        ("high = 60", "high = 40", "`outlier.high` must be above"),
        ("outlier =", "# ", "`outlier` is missing"),
        ("ratio_power", "difference_power", "`estimators[0].alpha` must be an odd integer"),
        ("separate_power", "separate_kl", "`estimators[1].alpha` does not apply"),
        ("mean = 1", "mean = [1, 0]", "`q` has 2 columns, and `p` has 1"),
        ("mean = 1", "mean = [1, 0], sd = [1, 1, 1]", "`q.mean` needs an item for each of the 3"),
        ("mean = 1", "cov = [[1, 2], [2, 1]]", "`q.cov` must give a finite, positive definite"),
        ("mean = 1", "cov = [[1, 0], [0.5, 1]]", "`q.cov` must be a symmetric matrix"),
        ("mean = 1", "sd = [1e200, 1]", "`q.sd` must give a finite"),
        ("1 }]", '1 }, { name = "ulsif" }]\ncoverage = 0.9', "`coverage` must be 0.95 for ulsif"),
        (
            "1 }]",
            '1 }, { name = "difference_power_scaled_corrected", alpha = 1 }]\noutliers_in = "q"',
            '`outliers_in` must be "both"',
        ),
        ("mean = 1", "mean = 1e9, sd = 1e-9", "`q` is too extreme"),
        ("= 7", "7", "not valid TOML"),
    ],
)
def test_a_mistake_is_reported_by_key(old, new, message, tmp_path, capsys):
    assert study(SMALL.replace(old, new), tmp_path) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def mixture(*parts):
    return f'{{ law = "mixture", parts = [{", ".join(parts)}] }}'


def nested(levels, width=1):
    return mixture(*width * [nested(levels - 1, width)]) if levels else '{ law = "laplace" }'


def powers(name, alphas):
    return f'{{ name = "{name}_power", alpha = {alphas} }}'


PAST_A_LIMIT = {
    "`estimators.alpha` must be at most 100": {"estimators": powers("difference", 1000001)},
    "`estimators.alpha[1]` must be at most 100": {"estimators": powers("ratio", [1, 1e300])},
    "`estimators` has 120, counting each alpha": {
        "estimators": f"[{powers('ratio', [*range(1, 61)])}, {powers('separate', [*range(1, 61)])}]"
    },
    "`sizes[1]` must be a whole number from 2 to 10,000,000": {"sizes": [300, 10**12]},
    "`sizes` must be a whole number": {"sizes": "inf"},
    "`outliers` must be a whole number from 0 to 10,000,000": {"outliers": 1e12},
    "`replicates` must be a whole number from 1 to 10,000,000": {"replicates": 10**7 + 1},
    "`seed` must be a whole number from 0": {"seed": 2**128},
    "`seed` is too large a number": {"seed": "0x" + 5000 * "f"},
    "`q.mean` is too large a number": {"q": f'{{ law = "normal", mean = {10**400} }}'},
    "`sizes` has 101 items": {"sizes": [*range(2, 103)]},
    "`outliers` has 21 items": {"outliers": [*range(21)]},
    "`sizes` and `outliers` make a sample of 10,000,005 rows": {"sizes": 10**7},
    "make 300 combinations": {"sizes": [*range(2, 102)], "outliers": [0, 1, 2]},
    "makes 120,000,000 fits": {"replicates": 10**7, "sizes": [10, 20, 30]},
    "makes 8,000,020,000,000 rows to fit": {"replicates": 10**6, "sizes": 10**6},
    "`p.parts` has 36 laws in all": {"p": nested(2, width=6)},
    "parts[0]` is nested more than 32 levels": {"outlier": nested(16)},
    "study.toml is nested more than 32 levels": {"sizes": 5000 * "[" + 5000 * "]"},
    "`p.weights` are too large": {"p": nested(1, 2).replace("]", "], weights = [1e308, 1e308]")},
    "`p` is too extreme": {"p": '{ law = "t", df = 1e308 }'},
    "too large for a config": {"sizes": [*range(2, 200_000)]},
}


def small_with(values):
    keys = dict(line.split(" = ", 1) for line in SMALL.strip().splitlines()) | values
    return "".join(f"{key} = {value}\n" for key, value in keys.items())


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_a_config_past_a_limit_is_refused_before_any_work(message, tmp_path, capsys):
    assert study(small_with(PAST_A_LIMIT[message]), tmp_path) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_config_at_the_limits_is_accepted():
    values = {"seed": 2**128 - 1, "sizes": 10**7, "outliers": 0, "replicates": 50_000}
    text = small_with(values | {"estimators": powers("difference", 99), "outlier": nested(5, 2)})
    assert Design.parse(Entry(tomllib.loads(text))).estimators[0].alpha == 99


def test_a_missing_config_is_named(tmp_path, capsys):
    assert main(["study", "nowhere.toml", "--out", str(tmp_path)]) == 2
    message = capsys.readouterr().err
    assert "nowhere.toml" in message
    assert "beyond_table1, coverage, million, table1" in message


def test_a_file_comes_before_a_shipped_config(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("table1").write_text("mine = 1")
    assert main(["study", "table1", "--out", "out"]) == 2
    assert "table1: `mine` is not a known key" in capsys.readouterr().err


def test_the_other_configs_draw_the_data_of_table_one():
    table, *others = (
        Design.parse(Entry.read(ROOT / f"configs/{name}.toml"))
        for name in ("table1", "beyond_table1", "coverage")
    )
    x, y = draw(table, 2000, 10, range(3))
    assert len(np.unique([x, y])) == 2 * 3 * 2010
    for design in others:
        np.testing.assert_array_equal(*(draw(d, 2000, 0, range(3)) for d in (design, table)))


WIDE = """
replicates = 3
sizes = 150
outliers = 20
outliers_in = "q"
coverage = 0.95
p = { law = "normal", cov = [[1, 0.5], [0.5, 1]] }
q = { law = "mixture", weights = [3, 1], parts = [
    { law = "normal", cov = [[1, 0.5], [0.5, 1]] }, { law = "normal", mean = [9, 9], sd = 0.5 },
] }
outlier = { law = "normal", mean = -40, sd = [1, 2] }
estimators = [{ name = "l1_distance" }, { name = "two_sample_test" }, { name = "ratio_logistic" }]
"""


def test_laws_of_several_columns_with_outliers_in_one_sample():
    design = Design.parse(Entry(tomllib.loads(WIDE.replace("150", "8000"))))
    (x,), (y,) = draw(design, 8000, 20, range(1))
    assert (x.shape, y.shape) == ((8000, 2), (8020, 2))
    assert np.cov(x.T) == approx([[1, 0.5], [0.5, 1]], abs=0.07)
    assert (y[:8000, 0] > 6).mean() == approx(0.25, abs=0.02)
    assert y[8000:].mean() == approx(-40, abs=1)
    assert design.truth == approx(0.5, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "rows"), [("cpu", 9020), ("gpu", 720)])
def test_a_sample_is_the_same_however_it_is_padded_or_batched(strategy, rows):
    alone, padded = (
        Design.parse(Entry(tomllib.loads(WIDE.replace("150", sizes))))
        for sizes in ("700", "[700, 9000]")
    )
    samples = padded_draw(padded, 700, 20, range(3), strategy)
    for sample, expected in zip(samples, draw(alone, 700, 20, range(3)), strict=True):
        assert sample.points.shape == (3, rows, 2)
        assert np.asarray(sample.points)[sample.given_weights] == approx(np.vstack(expected))


@pytest.mark.slow
def test_model_free_estimators_are_the_public_functions(tmp_path):
    assert study(WIDE, tmp_path) == 0
    distance, test, _ = rows(tmp_path / "out/replicates.csv")[:3]
    (x,), (y,) = draw(Design.parse(Entry(tomllib.loads(WIDE))), 150, 20, range(1))
    expected = jb.l1_distance(x, y)
    stored = [float(distance[name]) for name in ("l1", "lower", "upper")]
    assert stored == approx([expected.value, *expected.interval])
    assert float(test["pvalue"]) == jb.two_sample_test(x, y).pvalue
    assert [row["rejected"] for row in rows(tmp_path / "out/summary.csv")] == ["", "1", ""]


def test_between_equal_laws_the_error_is_absolute(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, "_plot_errors", lambda *_: None)
    law, estimator = '{ law = "normal" }', '{ name = "separate_kl" }'
    # These samples are as long as those of the tests of folders, and so share their program.
    values = {"p": law, "q": law, "outlier": law, "estimators": estimator}
    assert study(small_with(values), tmp_path) == 0
    assert "Absolute error against the true L1 of 0," in capsys.readouterr().out
    first = rows(tmp_path / "out/summary.csv")[0]
    l1 = [float(r["l1"]) for r in rows(tmp_path / "out/replicates.csv") if cell(r) == cell(first)]
    assert float(first["mean_error"]) == approx(np.mean(l1), rel=1e-5)


def test_a_kept_trace_serves_later_runs_of_the_same_code(tmp_path, monkeypatch, request):
    traced, folder = [], jax.config.jax_compilation_cache_dir

    def scaled(score, x):
        traced.append(x.shape)
        return (score.alpha * x,)

    def later_run(alpha, rows=2):
        monkeypatch.setattr(kept, "_loaded", {})
        call = partial(kept.kept, scaled, jb.DensityPower(alpha))
        return jb.map_batch(call, np.ones((1, rows)))[0].sum()

    request.addfinalizer(partial(jax.config.update, "jax_compilation_cache_dir", folder))
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    assert [later_run(0.5), later_run(0.25), len(traced)] == [1, 0.5, 1]
    (file,) = tmp_path.glob("*-trace")
    file.write_bytes(file.read_bytes()[:-1])
    assert [later_run(0.5), later_run(0.5), len(traced)] == [1, 1, 2]
    assert [later_run(1), later_run(3), later_run(0.5, rows=4), len(traced)] == [2, 6, 2, 5]
    monkeypatch.setattr(kept, "_code", lambda: "edited")
    assert [later_run(0.5), len(traced)] == [1, 6]
