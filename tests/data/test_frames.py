"""Data frames as input."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg.data.inputs import checked_pair


def columns(rng, shift, n=500):
    days = rng.integers(0, 300, n) + 100 * shift
    return {
        "size": [
            None if gone else v
            for gone, v in zip(rng.random(n) < 0.1, rng.normal(shift, 1, n).tolist(), strict=True)
        ],
        "kind": rng.choice(
            ["a", "b", "c", None], n, p=[0.5 - shift / 4, 0.3, 0.1 + shift / 4, 0.1]
        ).tolist(),
        "flag": (np.arange(n) % 2 == 0).tolist(),
        "day": [datetime.date(2024, 1, 1) + datetime.timedelta(int(day)) for day in days],
        "at": [datetime.datetime(2024, 1, 1, int(hour)) for hour in rng.integers(0, 24, n)],
    }


@pytest.fixture
def frames(rng):
    return pd.DataFrame(columns(rng, 0)), pd.DataFrame(columns(rng, 1))


def test_every_library_and_order_of_columns_gives_the_same_numbers(rng):
    x, y = columns(rng, 0), columns(rng, 1)
    *expected, encoding = checked_pair(pd.DataFrame(x), pd.DataFrame(y), None)
    assert [field.kind for field in encoding.fields] == ["date", "date", "number", "text", "number"]
    kinds = (
        pl.DataFrame,
        pl.LazyFrame,
        pa.table,
        pa.RecordBatch.from_pydict,
        lambda d: pd.DataFrame(d).convert_dtypes().astype({"kind": "category"}),
    )
    for kind in kinds:
        points = encoded(kind(x), kind(dict(reversed(y.items()))))
        assert all((a == b.points).all() for a, b in zip(points, expected, strict=True))


@pytest.mark.slow
def test_every_estimator_takes_them(frames):
    x, y = frames
    assert jb.l1_distance(x, y, columns=["kind"]).value == approx(0.5, abs=0.1)
    assert jb.divergence(x, y, "js", columns=["size"]).value == approx(0.1, abs=0.04)
    test = jb.two_sample_test(x, y, permutations=99)
    assert {name for name, p in test.columns.items() if p <= 0.05} == {"size", "kind", "day"}
    assert jb.kde(x[["day"]])(x[:3]) == approx(1 / (300 * 86_400), rel=0.5)
    assert (
        jb.density_difference(x, y, columns=["kind"])(pd.DataFrame({"kind": ["a", "c"]})) @ [1, -1]
        > 0
    )
    assert jb.change_scores(pd.concat(frames), 100, columns=["size", "kind"]).argmax() == approx(
        500, abs=15
    )


def test_weights_come_in_the_rows_order_and_balance_each_column(frames):
    source, target = frames[0].set_index(np.arange(500)[::-1]), frames[1]
    result = jb.importance_weights(source=source, target=target, columns=["size", "kind"])
    for level in "ac":
        share = np.average(source.kind == level, weights=result.weights)
        assert share == approx(np.mean(target.kind == level), abs=0.05)
    gaps = [
        abs(np.mean(source.kind == k) - (p := np.mean(target.kind == k))) / (p * (1 - p)) ** 0.5
        for k in "abc"
    ]
    assert result.balance["kind"][0] == approx(max(gaps))
    assert max(after for _, after in result.balance.values()) < 0.15


def test_a_lacking_or_mismatched_column_is_named(frames):
    x, y = frames
    for first, second, message in [
        (x, y.drop(columns="flag"), "y has no column 'flag'"),
        (x.drop(columns="flag"), y, "x has no column 'flag'"),
        (x, y.assign(size="big"), "'size' is of the kind number, but in y it is text"),
        (x.assign(size="big"), y, "'size' is of the kind text, but in y it is number"),
        (x, y.assign(day=["01/02/2024", "03/04/2024"] * 250), "y, row 0 .* month first"),
        (x, y.rename(columns={"size": 1, "kind": "1"}), "y has the columns 1 and '1'"),
        ([1.0, pd.NA, 2.0], [1, 2], "x holds pd.NA in row 1"),
        ([[1, 2], [3, 4]], [[1, 2], [3, 4], [5, None]], "y holds None in row 2"),
        (x, y.assign(size=np.inf), "y holds inf in row 0 .* column 'size'"),
        (x, np.ones((9, 5)), "y is not a data frame"),
        (x, y[:0], "y is empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            jb.l1_distance(first, second)


def test_a_fitted_function_finds_its_columns_by_name(frames):
    x, y = frames
    ratio = jb.density_ratio(x, y, columns=["kind"])
    assert ratio(pl.DataFrame({"extra": 1, "kind": ["a", "c"]})) == approx([2, 0.29], rel=0.35)
    with pytest.raises(ValueError, match="points has no column 'kind'"):
        ratio(x.drop(columns="kind"))


def test_being_missing_is_a_value(pair):
    x, y = pd.DataFrame({"v": pair[0]}), pd.DataFrame({"v": pair[1] - 1})
    y.loc[:199, "v"] = np.nan
    assert jb.l1_distance(x, y).value == approx(0.4, abs=0.03)
    assert jb.l1_distance(x, y.assign(v=None)).value > 1.98
    weights = jb.importance_weights(source=y, target=x).weights
    assert (weights[:200].mean(), weights[200:].mean()) == approx((0, 1.25), abs=0.03)


def test_a_category_in_one_sample_is_a_difference(rng):
    x, y = rng.choice(["a", "b"], 1000), rng.choice(["a", "b", "new"], 1000, p=[0.45, 0.45, 0.1])
    for form in np.asarray, list, pd.Series, pl.Series:
        assert jb.l1_distance(form(x), form(y)).value == approx(0.2, abs=0.05)
    assert not jb.divergence(y, x).bounded
    assert np.isfinite(jb.density_ratio(x, y)(["unseen"])).all()


@pytest.mark.slow
def test_many_categories_that_each_differ(rng):
    p, q = rng.dirichlet(np.full(60, 3.0), 2)
    x, y = (pd.DataFrame({"kind": rng.choice(60, 5000, p=law).astype(str)}) for law in (p, q))
    assert jb.l1_distance(x, y).value == approx(np.abs(p - q).sum(), abs=0.05)


def test_identifiers_are_left_out_unless_chosen(rng):
    x, y = (
        pd.DataFrame(
            {
                "n": rng.permutation(300) + 5000 * side,
                "orderId": rng.integers(10**9, size=300) + 10**9 * side,
                "remark": [f"text {v}" for v in rng.random(300)],
                "price": np.sort(rng.normal(5e6, 1e6, 300).round()),
                "store_id": rng.integers(5, size=300),
            }
        )
        for side in (0, 1)
    )
    result = jb.l1_distance(x, y)
    assert (result.value, result.left_out) == (0, ["n", "orderId", "remark"])
    assert "left out as identifiers or free text: n, orderId, remark" in str(result)
    renamed = y.assign(orderId=y.remark)  # a clash of kinds is no error in what is left out
    assert jb.l1_distance(x, renamed).left_out == result.left_out
    assert jb.l1_distance(x, y, columns=["n"]).value > 1.9


@pytest.mark.parametrize("name", ["salary", "copy_number", "NO", "index", "row", "paid"])
def test_a_sorted_and_distinct_measurement_counts(name, rng):
    x, y = (
        pd.DataFrame({name: start + rng.integers(20, 60, 40).cumsum(), "k": 1})
        for start in (1000, 5000)
    )
    assert [field.name for field in checked_pair(x, y, None)[2].fields] == sorted([name, "k"])


def test_whether_an_identifier_is_missing_counts():
    x = pd.DataFrame({"email": [f"u{i}@example.org" for i in range(500)]})
    result = jb.l1_distance(x, ("other" + x).mask(x.index.to_series() < 200))
    assert (result.value, result.left_out) == (approx(0.8, abs=0.03), ["email"])


def encoded(x, y):
    first, second, _ = checked_pair(x, y, None)
    return first.points, second.points


@pytest.mark.parametrize("kind", "Mm")
@pytest.mark.parametrize(
    "form",
    [
        *(pd.Series, pd.Index, list, pl.from_pandas, pa.array),
        lambda times: times.to_numpy(),
        lambda times: times.to_numpy()[:, None],
        lambda times: times.astype("category"),
        lambda times: times.astype(str),
    ],
)
def test_times_are_seconds_in_any_unit_and_nat_is_missing(kind, form, rng):
    seconds = rng.integers(10**6, size=50)
    times = pd.Series(seconds.astype(f"{kind}8[s]")).mask(np.arange(50) < 5)
    for points in encoded(times, form(times.dt.as_unit("ns"))):
        assert points[5:, 0] == approx(seconds[5:])
        assert points[:, 1].tolist() == [1] * 5 + [0] * 45


@pytest.mark.parametrize(
    "form", ["%d %b %Y", "%B %d, %Y", "%d/%m/%y", "%m/%d/%Y %I:%M %p", "%Y-%m-%dT%H:%M:%SZ"]
)
def test_dates_held_as_text_are_dates(form, rng):
    days = pd.Series((rng.integers(9000, size=60) - 9000).astype("M8[D]"))
    typed, text = encoded(days.to_frame("day"), days.dt.strftime(form).to_frame("day"))
    assert (typed == text).all()


def test_dates_are_found_among_words_in_any_order():
    days = np.arange(1500).astype("M8[D]").astype(str)
    cells = [cell for k, day in enumerate(days) for cell in (f"pending {k}", day)]
    for rows in cells, sorted(cells):
        frame = pd.DataFrame({"day": rows})
        assert checked_pair(frame, frame, ["day"])[2].fields[0].kind == "date"


def test_categories_are_the_same_however_they_are_stored(rng):
    k = rng.choice([1, 2, 30], 60)
    for first, second in [
        (pd.Categorical(k), k),
        (pd.Categorical(k), pd.Categorical(1.0 * k, categories=[30.0, 2.0, 1.0])),
        (pd.Categorical(k), k.astype(str)),
        (pd.Categorical(k * 0.1 * 3), pd.Categorical((k * 3 / 10).astype(np.float32))),
        ([1, 2, "4+"] * 20, ["1", "2", "4+"] * 20),
        ([b"a", b"b", b"c"] * 20, [*"abc"] * 20),
    ]:
        x, y, encoding = checked_pair(pd.DataFrame({"v": first}), pd.DataFrame({"v": second}), None)
        assert (x.points == y.points).all()
        assert (encoding.fields[0].kind, len(encoding.fields[0].codes)) == ("text", 3)


@pytest.mark.slow
def test_adjusted_p_values_hold_the_familywise_level(rng):
    false_finds = 0
    for seed in range(40):
        x, y = rng.normal(size=(2, 60, 6))
        result = jb.two_sample_test(x + 2 * np.eye(6)[0], y, permutations=99, seed=seed).columns
        assert result.pop("column 0") == 0.01
        false_finds += min(result.values()) <= 0.1
    assert 1 <= false_finds <= 8  # unadjusted, about 16


@pytest.mark.slow
def test_long_columns_are_compared_through_counts(rng):
    x, y = (
        pd.DataFrame({"v": rng.normal(m, 1, 5000), "same": rng.poisson(3, 5000)}) for m in (0, 1)
    )
    first, second = jb.compare(x, y, permutations=19).columns
    assert (first.name, first.l1) == ("v", approx(0.766, abs=0.04))
    assert np.ptp(first.interval) == approx(0.075, abs=0.02)
    assert second.l1 == 0


def test_a_lone_column_of_objects_or_categories_meets_plain_numbers(rng):
    k = rng.integers(3, size=60)
    for dtype in "category", object:
        x, y = encoded(pd.Series(k, dtype=dtype), k)
        assert (x == y).all()


def test_words_among_numbers_are_plotted_by_name():
    x, y = pd.DataFrame({"v": [1, 2] * 9}), pd.DataFrame({"v": [1, 2, "4+", "other", None] * 9})
    labels = {label.get_text() for label in jb.plot_samples(x, y).get_xticklabels()}
    assert labels == {"1", "2", "4+", "other", "(missing)"}


def test_a_list_of_decimals_is_numbers():
    x, y, _ = checked_pair([Decimal("0.1"), Decimal("2.5")], [0.1, 2.5], None)
    assert x.points.tolist() == y.points.tolist() == [[0.1], [2.5]]
