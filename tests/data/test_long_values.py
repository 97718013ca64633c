"""Integers past 2**53 and nanosecond times keep their last digits."""

import json
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg.data.inputs import checked_pair
from jaxbreg.tables.files.samples import read_samples
from jaxbreg.tables.files.source import Reading

STEPS = np.arange(60) % 3
CODES = 2**60 + STEPS
MOMENTS = np.datetime64("2024-01-01T12:00", "ns") + STEPS.astype("m8[ns]")
DURATIONS = np.timedelta64(400, "D").astype("m8[ns]") + STEPS.astype("m8[ns]")


def frame(values, dtype=None):
    return pd.DataFrame({"v": pd.Series(values, dtype=dtype)})


def encoded(x, y):
    """The first column of each, from the least value of x."""
    first, second, _ = checked_pair(x, y, None)
    return [sample.points[:60, 0] - first.points[0, 0] for sample in (first, second)]


INTEGERS = {
    "array": np.asarray,
    "two columns": lambda codes: np.c_[codes, STEPS],
    "negative": lambda codes: codes - 2**62,
    "uint64": lambda codes: codes.astype("u8") + np.uint64(2**63),
    "list": lambda codes: codes.tolist(),
    "list beside floats": lambda codes: [[code, 0.5] for code in codes],
    "weighted": lambda codes: jb.Sample(np.r_[0, codes], np.arange(61)),
    "series": pd.Series,
    "frame": frame,
    "nullable": lambda codes: frame([*codes.tolist(), None], "Int64"),
    "objects": lambda codes: frame([*(2**80 + code for code in codes.tolist()), None], object),
    "decimals": lambda codes: [*map(Decimal, codes.tolist())],
    "polars": lambda codes: pl.DataFrame({"v": [*codes.tolist(), None]}),
    "arrow": lambda codes: pa.table({"v": [*codes.tolist(), None]}),
}
TIMES = {
    "array": np.asarray,
    "list": list,
    "pandas' scalars": lambda times: pd.Series(times).tolist(),
    "series with NaT": lambda times: pd.Series([*times, None]),
    "categorical": lambda times: pd.Series(times).astype("category"),
    "text": lambda times: pd.Series(times).astype(str),
    "polars": pl.Series,
    "arrow": pa.array,
}


@pytest.mark.parametrize("form", INTEGERS)
def test_long_integers_keep_their_differences(form):
    x, y = encoded(INTEGERS[form](CODES), INTEGERS[form](CODES + 3))
    assert (x.tolist(), y.tolist()) == (STEPS.tolist(), (STEPS + 3).tolist())


@pytest.mark.parametrize("times", [MOMENTS, DURATIONS], ids=["dates", "durations"])
@pytest.mark.parametrize("form", TIMES)
def test_nanoseconds_keep_their_differences(form, times):
    x, y = encoded(times, TIMES[form](times + np.timedelta64(3, "ns")))
    assert 1e9 * np.r_[x, y] == approx(np.r_[STEPS, STEPS + 3], abs=0.02)


def test_a_time_is_one_value_in_any_unit_and_zone():
    coarse = np.datetime64("2024-01-01T12:00", "us") + STEPS * np.timedelta64(100_001, "us")
    fine = pd.Series(coarse.astype("M8[ns]") + (np.arange(60) // 59).astype("m8[ns]"))
    x, y = encoded(coarse, fine.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    assert (x == y).tolist() == [True] * 59 + [False]


def test_times_that_went_through_floats_are_the_same(rng):
    minutes, moments = (
        rng.integers(300, size=500),
        1_700_000_000_000 + rng.integers(10**10, size=500),
    )
    for x, y in [
        (pd.to_timedelta(minutes / 60, unit="h"), pd.to_timedelta(minutes, unit="min")),
        (pd.to_timedelta(np.float32(minutes / 60), unit="h"), pd.to_timedelta(minutes, unit="min")),
        (pd.to_datetime(moments / 1000, unit="s"), pd.to_datetime(moments, unit="ms")),
    ]:
        first, second = encoded(pd.Series(x), pd.Series(y))
        assert (x != y).any()
        assert (first == second).all()


@pytest.mark.parametrize("gap", [1, 500, 1000])
def test_close_times_stay_apart_in_a_column_that_spans_weeks(gap):
    days = MOMENTS[0] + STEPS * np.timedelta64(10, "D")
    assert len(np.unique(encoded(days, days + np.timedelta64(gap, "ns")))) == 6


@pytest.mark.parametrize("values", [CODES, MOMENTS], ids=["integers", "dates"])
def test_a_saved_ratio_tells_neighbours_apart(values, tmp_path):
    x, y = (np.repeat(values[:3], counts) for counts in ([300, 200, 100], [100, 200, 300]))
    jb.save(jb.density_ratio(x, y), tmp_path / "ratio.npz")
    ratio = jb.load(tmp_path / "ratio.npz")
    assert ratio(values[:3]) == approx([3, 1, 1 / 3], rel=0.1)
    assert ratio(list(values[2:3])) == approx([1 / 3], rel=0.1)


def test_a_kde_takes_bounds_and_points_in_full_and_refuses_traced_ones():
    density = jb.kde(CODES, bandwidth=1, bounds=(2**60 - 1, None))
    expected = jb.kde(STEPS, bandwidth=1, bounds=(-1, None))
    assert density(2**60 + np.arange(-3, 5)) == approx(expected(np.arange(-3, 5)))
    with pytest.raises(TypeError, match="last digits"):
        jax.jit(density)(CODES)


@pytest.mark.parametrize(
    ("values", "shown"), [(CODES, str(2**60 + 2)), (MOMENTS, "2024-01-01T12:00:00.000000002")]
)
def test_findings_and_plots_give_the_whole_value(values, shown):
    x, y = (frame(np.repeat(values[:3], counts)) for counts in ([300, 300, 10], [155, 155, 300]))
    found = jb.compare(x, y, permutations=19)
    assert found.distance.value == approx(2 * 290 / 610, abs=0.05)
    assert shown in found.findings[0].text
    axes = jb.plot_samples(x, y)
    assert axes.get_xlabel().startswith("v − ")


def test_values_that_cannot_be_kept_apart_are_refused():
    clusters = np.r_[CODES, CODES + 2**62]
    for x, y in (clusters, clusters + 3), (CODES, CODES.astype(float)):
        with pytest.raises(ValueError, match="differ only in their last digits"):
            checked_pair(x, y, None)
    assert len(np.unique(checked_pair(*2 * [frame(clusters, "category")], None)[0].points)) == 6


def test_long_integers_that_floats_keep_apart_equal_their_floats(rng):
    hashes = rng.integers(2**62, size=3)[STEPS]
    x, y = encoded(hashes, hashes.astype(float))
    assert (x == y).all()


def test_long_row_numbers_are_an_identifier():
    x, y = (frame(2**60 + np.arange(k, k + 300)).assign(k=1) for k in (0, 300))
    assert checked_pair(x, y, None)[2].left_out == ["v"]


@pytest.mark.parametrize("labels", [CODES, MOMENTS, DURATIONS], ids=["codes", "dates", "spans"])
def test_long_labels_are_groups_of_their_own(labels, rng):
    x = rng.normal(size=60)
    found = [
        checked_pair(x, x, None, groups=(form(labels), labels))
        for form in (list, pd.Series, pl.Series, pa.array)
    ]
    for form in pd.DataFrame, pl.DataFrame, pa.table:
        found.append(checked_pair(*2 * [form({"x": x, "g": labels})], None, groups="g"))
    for first, second, _ in found:
        assert first.groups.tolist() == second.groups.tolist() == STEPS.tolist()


@pytest.mark.parametrize("values", [CODES, MOMENTS, DURATIONS], ids=["codes", "dates", "spans"])
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_files_keep_the_last_digits(suffix, values, tmp_path):
    table, path, stored = frame(values).assign(k=1), tmp_path / f"a{suffix}", tmp_path / "b.parquet"
    table.to_parquet(stored)
    if suffix == ".jsonl":
        cells = [cell if isinstance(cell, int) else str(cell) for cell in table.v]
        path.write_text("".join(json.dumps({"v": cell, "k": 1}) + "\n" for cell in cells))
    else:
        table.to_csv(path, index=False) if suffix == ".csv" else table.to_parquet(path)

    parts = read_samples([path, stored], Reading(columns=["v"]))
    x, y = encoded(parts[0].table, parts[1].table)
    assert (x == y).all()
    assert x / x[1] == approx(STEPS, abs=0.05)
    parts = read_samples([path, stored], Reading(groups="v"))
    assert parts[0].groups.tolist() == parts[1].groups.tolist() == STEPS.tolist()
    parts = read_samples([path], Reading(by="v"))
    assert [part.rows[0] for part in parts] == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [("a.csv", "v\n", "{}.0"), ("a.csv", "v\n", '"{:,}"'), ("a.jsonl", "", '{{"v": {}.0}}')],
)
def test_long_integers_may_be_written_with_marks(name, header, line, tmp_path):
    (tmp_path / name).write_text(header + "\n".join(map(line.format, CODES.tolist())))
    table = read_samples(2 * [tmp_path / name], Reading())[0].table
    assert [table["v"].cell(row) for row in range(60)] == CODES.tolist()
