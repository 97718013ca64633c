"""`jb.study`, as a researcher calls it."""

import csv
import gc
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import approx, compilations
from scipy import stats
from sklearn.linear_model import LinearRegression

import jaxbreg as jb
from jaxbreg.batch import memory
from jaxbreg.studies import plan, results

SCORE, MODEL = jb.Logistic(), jb.ExpQuadraticRatio()


def draw(key, n=20, shift=0.0):
    x, y = jax.random.normal(key, (2, n))
    return x, y + shift


def numpy_draw(key, n=20, shift=0.0):
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    return rng.normal(0, 1, n), rng.normal(shift, 1, n)


def gap(x, y):
    return y.mean() - x.mean()


def plain_gap(x, y):
    return float(gap(x, y))


def estimates(result, **cell):
    return np.array([row["estimate"] for row in result.replicates if cell.items() <= row.items()])


def test_each_measure_and_its_error_follow_theory():
    sd, count = 0.1**0.5, 1100  # They are tallied in two batches.

    def with_interval(x, y):
        return gap(x, y), (gap(x, y) - sd, gap(x, y) + sd)

    def z_test(x, y):
        return type("Test", (), {"pvalue": 2 * jax.scipy.stats.norm.sf(abs(gap(x, y)) / sd)})

    estimators = {"gap": with_interval, "test": z_test, "off": lambda x, y: gap(x, y) + 0.5}
    result = jb.study(draw, estimators, {"shift": [0, 0.5]}, lambda shift: shift, count)
    for row in result.summary:
        bias, power = 0.5 * (row["estimator"] == "off"), stats.foldnorm(row["shift"] / sd).sf(1.96)
        rmse, share = np.hypot(bias, sd), 2 * stats.norm.cdf(1) - 1
        expected = {
            "mean": (row["shift"] + bias, sd),
            "bias": (bias, sd),
            "sd": (sd, sd / 2**0.5),
            "rmse": (rmse, np.sqrt(2 * sd**4 + 4 * bias**2 * sd**2) / (2 * rmse)),
            "coverage": (share, np.sqrt(share * (1 - share))),
            "rejected": (power, np.sqrt(power * (1 - power))),
        }
        names = {"gap": [*expected][:5], "off": [*expected][:4], "test": ["rejected"]}
        for name, (value, spread) in expected.items():
            if name in names[row["estimator"]]:
                assert row[name] == approx(value, abs=4 * spread / count**0.5)
                assert row[name + "_se"] == approx(spread / count**0.5, rel=0.3)
            else:
                assert row[name] is row[name + "_se"] is None
    for frame in pd.DataFrame(result.summary), pl.DataFrame(result.summary):
        assert list(frame["shift"]) == 3 * [0] + 3 * [0.5]
        assert list(frame["failed"]) == 6 * [0]


@pytest.mark.parametrize(("centre", "unit"), [(0, 1), (1e6, 1), (3, 1e200), (3, 1e-200), (0.1, 0)])
def test_moments_taken_in_batches_are_those_of_all_the_values(centre, unit, rng):
    noise = np.sort(rng.exponential(size=200)) * (unit > 0)  # Each batch moves the mean.
    unit, moments = unit or 1, results.RunningMoments()
    for batch in np.split(unit * (centre + noise), [0, 1, 3, 3, 50]):
        moments.add(batch)

    def root_and_error(squares):
        root = squares.mean() ** 0.5
        return root, stats.sem(squares) / (2 * root or 1)

    expected = [
        (centre + noise.mean(), stats.sem(noise)),
        root_and_error((noise - noise.mean()) ** 2 * 200 / 199),
        root_and_error((centre + noise) ** 2),
    ]
    actual = moments.mean_and_error(), moments.sd(), moments.root_mean_square(0)
    assert np.divide(actual, unit) == approx(expected, rel=1e-8)


@pytest.mark.parametrize("source", [draw, numpy_draw])
def test_data_depends_on_the_seed_the_setting_and_the_index_alone(source):
    def spoil(x, y):
        x[:] = 0
        return 1.0

    estimators = {"spoil": spoil, "traced": gap, "plain": plain_gap}
    result = jb.study(source, estimators, {"shift": [1, 0], "n": [20]}, replicates=9)
    expected = estimates(result, estimator="traced", shift=0)
    assert len(set(expected)) == 9
    assert estimates(result, estimator="plain", shift=0) == approx(expected)
    assert estimates(result, estimator="traced", shift=1) != approx(expected + 1)
    grid = {"n": np.array([20]), "shift": 0.0}
    for strategy in "cpu", "gpu":
        alone = jb.study(source, {"a": gap}, grid, replicates=4, strategy=strategy)
        assert estimates(alone) == approx(expected[:4])
    assert estimates(jb.study(source, {"a": gap}, grid, replicates=9, seed=1)) != approx(expected)


def test_a_failure_is_counted_and_stops_nothing():
    def raises(x, y):
        if x[0] > 0:
            raise ArithmeticError("no")
        return gap(x, y)

    def swallows(x, y):
        try:
            return LinearRegression().fit(x[:, None], y).intercept_
        except Exception:
            return np.nan

    estimators = {
        "first": lambda x, y: x[0],
        "raises": raises,
        "inf": lambda x, y: gap(x, y) / (x[0] <= 0),
        "sklearn": swallows,
        "bug": lambda x, y: x.meen(),
        "many": lambda x, y: x,
    }
    with pytest.warns(RuntimeWarning) as warned:
        result = jb.study(draw, estimators, replicates=30)
    positive = (estimates(result, estimator="first") > 0).sum()
    assert 0 < positive < 30
    assert [row["failed"] for row in result.summary] == [0, positive, positive, 0, 30, 30]
    assert result.summary[1]["mean"] == approx(result.summary[2]["mean"])
    assert list(result.errors) == ["bug", "many"]
    for text in str(result), " ".join(str(warning.message) for warning in warned):
        assert "has no attribute 'meen'" in text
        assert "not a ndarray of shape (20,)" in text


def test_changed_variables_and_unseeded_numbers_are_not_frozen_into_a_program():
    def shifted(x, y):
        return gap(x, y) + offset

    offset = 0.0
    before = estimates(jb.study(draw, {"a": shifted}, replicates=5))
    with compilations() as seen:
        jb.study(draw, {"a": shifted}, replicates=7)
    assert not seen
    offset = 1.0
    assert estimates(jb.study(draw, {"a": shifted}, replicates=5)) == approx(before + 1)

    rng = np.random.default_rng(0)
    noisy = jb.study(draw, {"a": lambda x, y: 0 * x[0] + rng.normal()}, replicates=5)
    assert len(set(estimates(noisy))) == 5
    with pytest.raises(ValueError, match="different data for the same key"):
        jb.study(lambda key: rng.normal(size=(2, 9)), {"a": gap})


def test_tables_of_any_length_and_settings_of_any_kind():
    def frames(key, law, kinds):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        size = rng.integers(5, 9)
        return pd.DataFrame({"v": law(rng, size), "kind": rng.choice(kinds, size)})

    laws = [lambda rng, size: rng.uniform(1, 2, size), lambda rng, size: rng.uniform(-2, -1, size)]
    grid = {"law": laws, "kinds": {"two": ["a", "b"]}}
    result = jb.study(frames, {"v": lambda frame: frame.v.mean()}, grid, replicates=9)
    assert [(row["law"], row["kinds"], row["mean"] > 0) for row in result.summary] == [
        ("<lambda>", "two", True),
        ("<lambda> (2)", "two", False),
    ]
    assert result.summary[0]["bias"] is None
    assert pl.DataFrame(result.summary).height == 2


@pytest.mark.slow
def test_an_estimators_fits_are_batched_and_are_those_of_fit(monkeypatch):
    def with_interval(x, y):
        fit = jb.fit(SCORE, MODEL, x, y)
        return fit, jb.uncertainty(SCORE, MODEL, fit, x, y)

    def tilted(x, y):
        unit = jnp.sqrt(2.0)
        model = jb.RatioModel(lambda t, z: t[0] + t[1] * z / unit, jnp.zeros(2))
        return jb.fit(SCORE, model, x / 2, y / 2).theta[1]

    estimators = {
        "fit": jax.jit(lambda x, y: jb.fit(SCORE, MODEL, x, y)),
        "interval": with_interval,
        "tilted": tilted,
        "own penalty": lambda x, y: jb.fit(SCORE, MODEL, x, y, penalty=x[0] ** 2),
        "slope": lambda x, y: jax.grad(lambda s: jb.fit(SCORE, MODEL, x + s, y).l1)(0.0),
    }
    samples, study = [], partial(jb.study, draw, grid={"n": 300, "shift": 1}, replicates=3)
    study({"keep": lambda x, y: samples.append((np.array(x), np.array(y))) or 0})
    monkeypatch.delattr(plan, "called")
    result = study(estimators)
    for name, estimator in estimators.items():
        alone = estimator(*samples[2])
        alone = alone[0] if name == "interval" else alone
        expected = getattr(alone, "l1", alone)
        assert estimates(result, estimator=name)[2] == approx(expected, rel=1e-5)
    row = next(row for row in result.replicates if row["estimator"] == "interval")
    assert [row["lower"], row["upper"]] == approx(with_interval(*samples[0])[1].l1_interval)


@pytest.mark.slow
def test_distances_and_tests_in_several_columns():
    def columns(key, shift):
        return jax.random.normal(key, (2, 150, 3)).at[1, :, 0].add(shift)

    estimators = {"l1": jb.l1_distance, "test": jb.two_sample_test}
    distance, test = jb.study(columns, estimators, {"shift": 2}, 1.365, replicates=6).summary
    assert abs(distance["bias"]) < 0.2
    assert distance["coverage"] >= 0.5
    assert test["rejected"] == 1


def test_names_stay_text(tmp_path):
    names = ["=1+1", "[a_b] 5% & $x^$ α\\", 'say "a,\nb"']
    result = jb.study(draw, dict.fromkeys(names, gap), {"shift": [-1, 0]}, 0, 5, out=tmp_path)
    lines = result.to_latex("bias").splitlines()
    assert lines[:4] == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"estimator & shift & bias \\",
        r"\midrule",
    ]
    escaped = r"{[}a\_b] 5\% \& \$x\textasciicircum{}\$ $\alpha$\textbackslash{} & -1 & $-$"
    assert lines[5].startswith(escaped)
    for name in "summary.csv", "replicates.csv":
        stored = list(csv.DictReader((tmp_path / name).read_text("utf-8").splitlines()))
        assert [row["estimator"] for row in stored[:3]] == ["'=1+1", names[1], 'say "a, b"']
        assert stored[0]["shift"] == "-1"
    ax = result.plot()
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().texts][:2] == names[:2]
    assert ax.containers[0][0].get_xydata() == approx(
        [[r["shift"], r["rmse"]] for r in result.summary[::3]]
    )
    result.plot("mean", against="estimator").figure.canvas.draw()
    with pytest.raises(ValueError, match="has no 'coverage'"):
        result.plot("coverage")


def test_latex_has_no_symbol_that_stops_pdflatex():
    result = jb.study(draw, {"Δ, n ≥ 5, χ²": gap}, {"shift": 0}, replicates=2)
    assert r"$\Delta$, n $\geq$ 5, $\chi$\textsuperscript{2} &" in result.to_latex()


def test_a_folder_opens_though_its_release_guarded_fewer_labels(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxbreg.studies.layout.inert", lambda text: text)
        first = jb.study(draw, {"gap": gap}, {"shift": {"-1 sd": -1}}, replicates=2, out=tmp_path)
    assert "gap,-1 sd,0," in (tmp_path / "replicates.csv").read_text()
    again = jb.study(draw, {"gap": gap}, {"shift": {"-1 sd": -1}}, replicates=2, out=tmp_path)
    assert again.summary == first.summary


def test_a_stopped_study_resumes_unless_its_code_has_changed(tmp_path, monkeypatch, capsys):
    calls, stop_at, factor = [], 13, 1

    def slow(x, y):
        calls.append(value := float(gap(x, y)))
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        if value > 1.2:
            raise ValueError('too large, "by far"')
        return factor * value

    def run(out, source=draw, **options):
        estimators = {"traced": gap, "slow": slow}
        return jb.study(source, estimators, {"shift": [0, 1]}, replicates=10, out=out, **options)

    def contents():
        return {path.name: path.read_bytes() for path in (tmp_path / "a").iterdir()}

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "a")
    before, stop_at = contents(), None
    with pytest.raises(ValueError, match="other code: for estimator=traced, shift=1, replicate"):
        run(tmp_path / "a", lambda key, shift: draw(key, shift=2 * shift))
    with pytest.raises(ValueError, match="another study"):
        run(tmp_path / "a", seed=1)
    assert contents() == before

    calls.clear()
    monkeypatch.setattr("jaxbreg.studies.study.QUIET_SECONDS", 0)
    resumed = run(tmp_path / "a")
    assert len(calls) == 12 + 8  # the few that were stored, to check them, and the rest
    assert "40/40" in capsys.readouterr().err
    assert resumed.summary == run(None).summary == run(str(tmp_path / "b")).summary
    assert contents()["replicates.csv"] == (tmp_path / "b/replicates.csv").read_bytes()
    assert run(tmp_path / "a", truth=0).summary[0]["bias"] == resumed.summary[0]["mean"]

    edited = shutil.copytree(tmp_path / "a", tmp_path / "c") / "replicates.csv"
    edited.write_text(edited.read_text().replace(",7,", ",7,1", 1))
    with pytest.raises(ValueError, match="has been edited"):
        run(tmp_path / "c")
    factor = 1.001
    with pytest.raises(ValueError, match="other code: for estimator=slow"):
        run(tmp_path / "a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"sd": [1]}}, "their own column 'sd'"),
        ({"grid": {"n": []}}, "has no values"),
        ({"grid": [1]}, "grid must map"),
        ({"grid": {"m": [1]}}, "unexpected keyword argument 'm'"),
        ({"estimators": [gap]}, "must map names"),
        ({"estimators": {"a": 1}}, "a name and a function"),
        ({"truth": "1"}, "must be a number or None"),
        ({"truth": {"b": 1}}, "not among the estimators"),
        ({"replicates": 0}, "from 1 to 10,000,000"),
        ({"significance": 5}, "a probability"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.study(draw, **{"estimators": {"a": gap}} | options)


def trimmed_in_place(x, y):
    x.sort()
    return x[:15].mean()


def test_numpy_code_keeps_its_meaning():
    def large(key):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        return rng.normal(1000, 1, 20), rng.integers(0, 100_000, 20)

    estimators = {
        "in place": trimmed_in_place,
        "wide integers": lambda x, y: (y**2).mean(),
        "cancelling": lambda x, y: (x**2).mean() - x.mean() ** 2,
    }
    plain = {name: lambda x, y, fn=fn: float(fn(x, y)) for name, fn in estimators.items()}
    with jax.enable_x64(False):
        assert jb.study(large, estimators, replicates=40).summary == (
            jb.study(large, plain, replicates=40).summary
        )
    with pytest.warns(RuntimeWarning, match="IndexError"):
        jb.study(draw, {"past the end": lambda x, y: x[50]}, replicates=5)


def test_a_rare_branch_on_global_randomness_is_refused():
    def sometimes(key):
        x, y = draw(key)
        return x, y + 5 * (np.random.rand() < 1e-3)  # noqa: NPY002

    with pytest.raises(ValueError, match="random numbers from the key"):
        jb.study(sometimes, {"gap": lambda x, y: y.mean() - x.mean()}, replicates=5)


def test_a_mended_failure_and_a_changed_draw_are_noticed(tmp_path):
    def faulty(x, y):
        return 1 / 0 if float(x[0]) > 0 else float(x[0])

    jb.study(draw, {"first": faulty}, replicates=40, out=tmp_path / "a")
    with pytest.raises(ValueError, match="other code"):
        jb.study(draw, {"first": lambda x, y: float(x[0])}, replicates=40, out=tmp_path / "a")
    rejects = {"rejects": lambda x, y: abs(y.mean() - x.mean()) * 10**0.5 > 1.96}
    jb.study(draw, rejects, replicates=40, out=tmp_path / "b")
    with pytest.raises(ValueError, match="other code"):
        jb.study(lambda key: draw(key, shift=0.5), rejects, replicates=40, out=tmp_path / "b")


def float32_mean(x, order):
    """Where a mean is near 0, rounding is a large share of it."""
    return float(np.cumsum(np.float32(x)[order])[-1] / len(x))


@pytest.mark.parametrize(
    ("order", "change", "resumes"),
    [
        (np.s_[::-1], lambda mean, x: mean, True),
        (np.s_[::-1], lambda mean, x: mean + (x[0] > 1), True),  # Rounding can tip a few results.
        (np.s_[:], lambda mean, x: mean + (x[0] > 1), False),  # Here none can have been tipped.
        (np.s_[::-1], lambda mean, x: 1 / 0 if x[0] > 1 else mean, False),
        (np.s_[::-1], lambda mean, x: 1.001 * mean, False),
    ],
)
def test_a_folder_resumes_where_sums_have_another_order(order, change, resumes, tmp_path):
    def run(estimator):
        return jb.study(partial(draw, n=5000), {"mean": estimator}, replicates=40, out=tmp_path)

    before = estimates(run(lambda x, y: float32_mean(x, np.s_[:])))
    (tmp_path / "replicates.csv").rename(tmp_path / "replicates.partial")
    again = partial(run, lambda x, y: change(float32_mean(x, order), x))
    if resumes:
        assert list(estimates(again())) == list(before)
    else:
        with pytest.raises(ValueError, match="other code"):
            again()


def test_settings_that_differ_in_a_number_share_their_programs():
    jb.study(draw, {"gap": gap}, {"shift": 0.5}, replicates=5)
    with compilations() as seen:
        result = jb.study(draw, {"gap": gap}, {"shift": [100, 200.5, 300]}, replicates=5)
    assert not seen
    assert [row["mean"] for row in result.summary] == approx([100, 200.5, 300], abs=1)


@pytest.mark.slow
def test_settings_that_each_compile_do_not_pile_up_programs(monkeypatch):
    monkeypatch.setattr(memory, "SPARE_PROGRAMS", 4)
    client, alive = jax.devices()[0].client, []

    def counted(key, n):
        gc.collect()
        alive.append(len(client.live_executables()))
        return draw(key, n)

    jb.study(counted, {"gap": gap}, {"n": range(10, 30)}, replicates=2)
    assert max(alive) < alive[0] + 15  # each of the 20 settings compiles two


def hungry(x, y):
    return jnp.sort(jnp.arange(2.0**50) * x[0])[5]  # petabytes, which are refused at once


def wrapping(x, y):
    try:
        return float(x[0]) + np.zeros(2**50)[0]
    except MemoryError as error:
        raise RuntimeError("The solver failed.") from error


@pytest.mark.parametrize(
    ("source", "estimator"),
    [
        (draw, hungry),
        (draw, lambda x, y: float(x[0]) + jax.jit(hungry)(x, y)),
        (draw, wrapping),
        (lambda key: (jax.jit(hungry)(*draw(key)), 0.0), gap),
    ],
)
def test_running_out_of_memory_stops_a_study_and_is_not_stored(source, estimator, tmp_path):
    with pytest.raises(MemoryError):
        jb.study(source, {"a": estimator}, replicates=2, out=tmp_path)
    assert not any(b"error" in path.read_bytes() for path in tmp_path.glob("*.csv"))
