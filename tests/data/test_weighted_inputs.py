"""Sampling weights, tables of counts, weighted frames, and settings for each column."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import approx
from matplotlib.figure import Figure
from scipy import stats

import jaxbreg as jb
from jaxbreg.data.inputs import checked_pair
from jaxbreg.data.rows import Data, effective_size

MODEL = jb.ExpQuadraticRatio()


@pytest.fixture
def frames(rng):
    def draw(shift):
        days = pd.Timestamp("2030-01-01") + pd.to_timedelta(rng.integers(0, 300, 400), unit="D")
        size = np.where(rng.random(400) < 0.1, np.nan, rng.normal(shift, 1, 400))
        return pd.DataFrame({"size": size, "kind": rng.choice([*"abc"], 400), "day": days})

    return draw(0), draw(1)


def answers(x, y, at):
    found = jb.compare(x, y, permutations=99)
    weights = jb.importance_weights(source=x, target=y)
    by_column = {column.name: column.l1 for column in found.columns}
    return np.r_[
        jb.l1_distance(x, y).interval,
        found.test.pvalue,
        [by_column[name] for name in sorted(by_column)],
        jb.density_ratio(x, y)(at),
        weights.effective_size,
    ]


def test_a_weighted_frame_keeps_its_names_and_kinds(frames):
    x, y = frames
    padded = pd.concat([x, x[:1]])
    samples = (
        jb.Sample(x, np.full(400, 7)),
        jb.Sample(pl.from_pandas(y.iloc[:, ::-1]), np.ones(400)),
    )
    assert answers(*samples, y[:5]) == approx(answers(x, y, y[:5]))
    logs, _ = jb.compare(jb.Sample(padded, np.arange(401) < 400), y, permutations=19).log_ratios
    assert np.array_equal(np.isnan(logs), np.arange(401) == 400)


def test_weighted_text_and_dates(frames):
    x, _ = frames
    late = x.day > x.day.median()
    for column, kept in (x.kind, x.kind != "a"), (list(x.kind), x.kind != "a"), (x.day, late):
        found = jb.l1_distance(jb.Sample(column, kept), column)
        assert found.value == approx(2 * (1 - kept.mean()), abs=0.06)
    sample = jb.Sample(x, 1 + 9 * (x.kind == "c"))
    ax = jb.plot_samples(sample, sample, "kind", ax=Figure().subplots())
    assert ax.get_xticklabels()[0].get_text() == "c"
    assert ax.patches[0].get_height() == approx(sample.weights[(x.kind == "c").values].sum())


def test_a_numeric_frame_in_a_sample_is_an_array_for_the_core(frames, pair):
    frame, weights = pd.DataFrame({"v": pair[0]}), np.exp(pair[0])
    fit = jb.fit(jb.KullbackLeibler(), jb.Gaussian(), jb.Sample(frame, weights))
    assert np.ravel(fit.theta["mu"]) == approx([np.average(pair[0], weights=weights)])
    with pytest.raises(TypeError, match="real numbers"):
        jb.fit(jb.KullbackLeibler(), jb.Gaussian(), jb.Sample(frames[0]))


def test_weights_in_a_series_are_matched_by_label(pair):
    values = pd.Series(pair[0])
    some, weights = values[values > 0].sort_values(), np.exp(values)
    assert jb.Sample(some, weights).given_weights == approx(np.exp(some))
    assert jb.kde(some.to_frame(), weights=weights).weights == approx(
        np.exp(some) / np.exp(some).sum()
    )
    for bad in weights[5:], weights.set_axis(np.arange(1000) // 2):
        with pytest.raises(ValueError, match="index"):
            jb.kde(values, weights=bad)


def test_bandwidths_follow_the_frames_order(rng):
    x = pd.DataFrame({"weight": rng.normal(70, 10, 200), "height": rng.normal(1.7, 0.1, 200)})
    truth = stats.norm.pdf(x[:1].values, x.values, [3, 0.03]).prod(1).mean()
    for options in (
        {"bandwidth": [3, 0.03]},
        {"bandwidth": [0.03, 3], "columns": ["height", "weight"]},
        {"bandwidth": pd.Series({"height": 0.03, "weight": 3})},
    ):
        assert jb.kde(x, **options)(x[:1]) == approx([truth])
    assert jb.kde(x).bandwidth == approx(jb.kde(x.values).bandwidth)
    with pytest.raises(ValueError, match="'weight', 'height'"):
        jb.kde(x, bandwidth={"weight": 3})


def test_a_model_gets_the_columns_in_the_frames_order(pair):
    x, y = (pd.DataFrame({"z": own, "a": pair[0][::-1]}) for own in pair)
    model = jb.RatioModel(lambda t, row: t[0] + t[1] * row[0], np.zeros(2))
    ratio = jb.density_ratio(x, y[["a", "z"]], model=model)
    assert ratio.log(y[:5]) == approx(0.5 - y.z[:5], abs=0.3)


def test_numpy_numbers_are_settings(pair):
    x, y = pair

    def results(whole, real):
        return np.r_[
            jb.change_scores(x, whole(100)),
            jb.two_sample_test(x, y, permutations=whole(127), seed=whole(1)).pvalue,
            jb.l1_distance(x, y, contamination=real(0.25)).value,
            jb.density_ratio(x, y, relative=real(0.25))(x[:3]),
            jb.importance_weights(source=x, target=y, cap=whole(4)).weights,
            jb.kde(x, bandwidth=real(0.25))(x[:3]),
            jb.penalised_density(x, penalty=real(2**-10))(x[:3]),
            jb.plot_samples(np.c_[x, y], np.c_[x, y], whole(1), ax=Figure().subplots()).get_xlim(),
        ]

    assert np.array_equal(results(np.int8, np.float32), results(int, float))


def test_a_traced_sample_gets_a_clear_error(pair):
    x, y = pair
    for call in (
        lambda z: jb.l1_distance(z, y).value,
        lambda z: jb.l1_distance(jb.Sample(x, z), y).value,
        lambda z: jb.l1_distance(jb.Sample(x, size=z[0]), y).value,
    ):
        with pytest.raises(TypeError, match="cannot run under jit"):
            jax.jit(call)(x)


def counted(rows):
    values, counts = np.unique(rows, return_counts=True)
    return jb.Sample(values, counts, size=len(rows))


def test_a_table_of_counts_gives_the_raw_rows_answer(rng):
    x, y = rng.uniform(0, 60, (2, 1500)).round()
    x = np.sort(np.where(rng.random(1500) < 0.3, 5 * (x / 5).round(), x))
    y.sort()
    tables, at = (counted(x), counted(y)), [10, 11]
    assert answers(*tables, at)[:-1] == approx(answers(x, y, at)[:-1])
    assert jb.kde(tables[0])(at) == approx(jb.kde(x)(at))
    raw, table = (jb.importance_weights(source=own, target=y) for own in (x, tables[0]))
    assert table.effective_size == approx(raw.effective_size)
    summed = np.bincount(x.astype(int), raw.weights)
    assert table.weights == approx(summed / summed.mean())
    assert jb.l1_distance(counted(np.ones(50)), counted(np.zeros(50))).value > 1.8


@pytest.mark.parametrize("name", [int, "city {}".format])
def test_a_frame_of_counts_has_no_identifier(name, rng):
    """Each value has one row, as an identifier's would."""
    draws = rng.integers(0, 60, 1000), np.minimum(rng.integers(0, 80, 1000), 59)
    raw = [pd.DataFrame({"v": sorted(map(name, own)), "same": 1}) for own in draws]
    tables = [frame.value_counts(sort=False).reset_index() for frame in raw]
    small, huge = (
        jb.l1_distance(*(jb.Sample(t[["v", "same"]], t["count"], size) for t in tables))
        for size in (1000, 1e8)
    )
    assert small.interval == approx(jb.l1_distance(*raw).interval)
    assert small.left_out == huge.left_out == []
    assert huge.value > small.value == approx(0.5, abs=0.15)


def left_out(x, y, rng):
    samples = (jb.Sample(pd.DataFrame(t), rng.random(len(pd.DataFrame(t)))) for t in (x, y))
    return checked_pair(*samples, None)[2].left_out


def test_two_age_pyramids_have_the_distance_of_their_shares():
    age = np.arange(90)
    frame, share = pd.DataFrame({"age": age, "band": age % 2}), np.exp(-age / 30)
    found = jb.l1_distance(jb.Sample(frame, share), jb.Sample(frame, share[::-1]))
    assert found.left_out == []
    assert found.interval[0] < np.abs(share - share[::-1]).sum() / share.sum() < found.interval[1]


def test_a_weighted_row_for_each_value_is_no_identifier(rng):
    day, states = np.arange(1, 366), [f"state {k}" for k in range(50)]
    counties = {"county": [f"c{k}" for k in range(900)], "state": states * 18}
    for x, y in [
        ({"age": range(90)}, {"age": range(100)}),
        ({"day": day, "month": day // 31}, {"day": day[::-1], "month": day[::-1] // 31}),
        ({"state": states, "rate": rng.random(50)}, {"state": states, "rate": rng.random(50)}),
        (counties, counties),
    ]:
        assert left_out(x, y, rng) == []


def test_a_weighted_survey_loses_its_identifiers(rng):
    def survey(name, labels, values=2):
        return {name: labels, "answer": rng.integers(values, size=len(labels))}

    emails, reweighted = [f"u{k}@example.org" for k in range(100)], survey("case", range(500), 9999)
    for x, y in [
        (survey("id", range(50)), survey("id", range(60))),
        (survey("respondent", range(120)), survey("respondent", range(190))),
        (survey("respondent", range(500)), survey("respondent", range(800))),
        (survey("respondent", range(50)), survey("respondent", range(50, 100))),
        (survey("case", 2**60 + np.arange(500)), survey("case", 2**60 + np.arange(800))),
        (survey("email", emails[:50]), survey("email", emails[50:])),
        (reweighted, reweighted),
    ]:
        assert left_out(x, y, rng) == [*x][:1]


def test_a_frames_rows_of_weight_zero_affect_nothing(frames):
    x = frames[0][["size"]].dropna()
    padded = pd.concat([x, pd.DataFrame({"size": [np.nan, np.inf]})])
    density = jb.kde(padded, weights=np.arange(len(padded)) < len(x))
    assert density(x[:5]) == approx(jb.kde(x)(x[:5]))


def test_a_network_is_judged_on_the_held_out_share_of_each_count():
    """It holds out a fifth of 10,000, so KL's standard error is √((0.33 + 0.38) / 2,000)."""
    x, y = (jb.Sample([0.0, 1.0], own, size=10_000) for own in ([7, 3], [4, 6]))
    model = jb.RatioModel(lambda t, z: t[:30].mean() + t[30:].mean() * z, np.zeros(60))
    found = jb.divergence(x, y, "kl", model=model)
    assert found.value == approx(stats.entropy([7, 3], [4, 6]), abs=0.07)
    assert np.ptp(found.interval) == approx(2 * 1.96 * np.sqrt(0.71 / 2000), rel=0.3)


@pytest.mark.parametrize("size", [None, 400_000])
def test_thinning_keeps_the_weighted_distribution(size, rng):
    points, weights = np.arange(20_000.0)[:, None], np.append(200_000, np.tile([19, 1], 10_000)[1:])
    sample = Data(points, weights / weights.sum(), size or effective_size(weights))
    rows, thinned = sample.thinned(2000, rng)
    assert len(rows) == 2000
    assert np.bincount(np.where(rows, 1 + rows % 2, 0), thinned.weights) == approx(
        [0.5, 0.475, 0.025], abs=0.02
    )
    assert thinned.size == approx(4000 if size else 4, rel=0.1)


def test_a_long_table_keeps_its_heavy_row(rng):
    x = counted(np.append(np.zeros(150_000), rng.lognormal(size=150_000)))
    assert jb.l1_distance(x, rng.lognormal(size=30_000)).value == approx(1, abs=0.02)


def survey(rng, mean):
    """It keeps a tenth of the units beyond 1, and weights those by 10."""
    units = rng.normal(mean, 1, 2000)
    chance = np.where(units > 1, 0.1, 1)
    kept = np.flatnonzero(rng.random(2000) < chance)[:1000]
    return jb.Sample(units[kept], 1 / chance[kept])


def tilted(rng, mean):
    x = rng.normal(mean - 0.7, 1, 1000)
    return jb.Sample(x, np.exp(0.7 * x))


def counts(rng, mean):
    return counted(rng.normal(mean, 1, 1000).round(1))


def pairs(draw, rng, shift, runs):
    """Rounded values are set against rounded ones: against others they would differ."""
    for _ in range(runs):
        yield draw(rng, shift), counts(rng, 0) if draw is counts else rng.normal(0, 1, 1000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "model"),
    [(survey, None), (tilted, None), (counts, None), (survey, MODEL), (tilted, MODEL)],
)
def test_intervals_cover_under_weights(draw, model, rng):
    """At 95%, over 21 misses in 200 have a chance of 1 in 2,000."""
    truth = 4 * stats.norm.cdf(0.5) - 2
    found = [jb.l1_distance(*both, model=model) for both in pairs(draw, rng, 1, 200)]
    low, high = np.transpose([one.interval for one in found])
    assert np.sum((truth < low) | (high < truth)) <= 21
    # The default model's interval also allows for heavy rows that the sample lacks.
    exact = 2 * 1.96 * np.std([one.value for one in found])
    assert np.mean(high - low) < (1.25 if model else 2.1) * exact


@pytest.mark.slow
@pytest.mark.parametrize("draw", [survey, tilted, counts])
def test_the_test_keeps_its_level_under_weights(draw, rng):
    def rejections(shift, runs):
        tests = (jb.two_sample_test(*b, permutations=99) for b in pairs(draw, rng, shift, runs))
        return sum(test.pvalue <= 0.05 for test in tests)

    assert rejections(0, 200) <= 21
    assert rejections(0.4, 20) >= 15
