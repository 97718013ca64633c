"""Rows that depend on each other."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg.data.groups import dependence_note
from jaxbreg.data.inputs import checked_pair

X, Y = np.arange(4.0), np.arange(3.0)


def codes(x=X, y=Y, *, groups, columns=None):
    first, second, _ = checked_pair(x, y, columns, groups=groups)
    return first.groups.tolist(), second.groups.tolist()


@pytest.mark.parametrize(
    "form", [list, np.array, jnp.array, pd.Series, pd.Categorical, pl.Series, pa.array]
)
def test_a_label_has_one_code_in_both_samples_whatever_its_type(form):
    for of_y in [7.0, 3.0, 3.0], ["7", "3", "3"], np.int8([7, 3, 3]):
        assert codes(groups=(form([5, 5, 7, 9]), of_y)) == ([0, 0, 1, 2], [1, 3, 3])


def test_long_integers_and_dates_are_labels():
    assert codes(groups=(2**60 + np.array([0, 0, 1, 2]), None)) == ([0, 0, 1, 2], [3, 4, 5])
    days = pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-02", "2020-01-03"])
    assert codes(groups=(pd.Series(days), days[1:].to_numpy())) == ([0, 1, 1, 2], [1, 1, 2])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])
def test_a_column_of_labels_is_not_compared(frame):
    x = frame({"who": list("aabc"), "v": X, "kind": list("uuvv")})
    y = frame({"v": Y, "who": list("cdd"), "kind": list("uvv")})
    first, _, encoding = checked_pair(x, y, None, groups="who")
    assert (encoding.names, first.categorical) == (["kind", "v"], (True, False))
    assert codes(x, y, groups="who", columns=["v"]) == ([0, 0, 1, 2], [2, 3, 3])
    with pytest.raises(ValueError, match="labels the groups"):
        codes(x, y, groups="who", columns=["who", "v"])


def test_labels_follow_their_rows():
    labels = pd.Series(["b", None, "a", "a"], index=[3, 2, 1, 0])
    x, _, _ = checked_pair(jb.Sample(pd.Series(X), [1, 2, 0, 1]), Y, None, groups=(labels, None))
    assert x.groups.tolist() == [0, 0, 1]
    assert x.only(np.array([True, False, True])).groups.tolist() == [0, 1]
    rows, thinned = x.thinned(2, np.random.default_rng(0))
    assert thinned.groups.tolist() == x.groups[rows].tolist()


@pytest.mark.parametrize(
    ("x", "groups", "message"),
    [
        (X, [1, 1, 2, 2], "must be a pair"),
        (X, ([1, 2], [1, 2, 3]), r"x needs one group label a row, shape \(4,\)"),
        (X, ([1, 1, 2, 2], [1, np.nan, 2]), "y has no group label in row 1"),
        (X, (pd.array([1, 1, None, 2]), None), "x has no group label in row 2"),
        (X, ([1, 1, 1, 1], None), "at least 2 groups"),
        (X, "who", "x has none of that name"),
        (pd.Series(X), (pd.Series([1, 1, 2, 2], index=[4, 5, 6, 7]), None), "index of the groups"),
        (jb.Sample(X, [5, 5, 5, 5], 20), ([1, 1, 2, 2], None), "table of counts"),
    ],
)
def test_bad_groups_are_named(x, groups, message):
    with pytest.raises(ValueError, match=message):
        codes(x, groups=groups)


def test_the_test_relabels_whole_groups():
    """Of the 20 ways to label six groups, only the true one and its mirror image part them."""
    labels = np.repeat([0, 1, 2], 10)
    found = jb.two_sample_test([0] * 30, [1] * 30, groups=(labels, labels + 3), permutations=4999)
    assert found.pvalue == approx(2 / 20, abs=0.015)


def test_the_test_swaps_within_pairs():
    """Four pairs differ, and the 2 of their 16 swaps that keep them in step do as well."""
    before = np.arange(24) < 4
    found = jb.two_sample_test(before, 0 * before, groups=2 * [range(24)], permutations=4999)
    assert found.pvalue == approx(2 / 16, abs=0.015)


def subjects(first, last, size):
    return lambda rng: np.repeat(range(first, last), size or rng.geometric(0.1, last - first))


#: Each sample's labels, and a shift that the test should find.
DESIGNS = {
    "50 subjects of 20 visits": (subjects(0, 50, 20), subjects(50, 100, 20), 0.8),
    "uneven sizes": (subjects(0, 20, None), subjects(20, 100, None), 1.2),
    "sizes that differ by design": (subjects(0, 20, 40), subjects(20, 320, 2), 1.0),
    "before and after": (subjects(0, 50, None), subjects(0, 50, None), 0.3),
    "three sites": (subjects(0, 3, 150), subjects(0, 3, 100), 0.35),
    "some in both": (subjects(0, 50, 10), subjects(25, 75, 10), 0.35),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DESIGNS)
def test_the_test_keeps_its_level_and_its_power(name, rng):
    *draws, shift = DESIGNS[name]

    def rejects(shift):
        groups, effects = [draw(rng) for draw in draws], rng.normal(size=320)
        x, y = (0.8 * effects[own] + rng.normal(0, 0.6, len(own)) for own in groups)
        return jb.two_sample_test(x + shift, y, groups=groups, permutations=99).pvalue <= 0.05

    assert sum(rejects(0) for _ in range(100)) <= 14  # more has a chance of 1 in 7,000
    assert sum(rejects(shift) for _ in range(20)) >= 14


@pytest.mark.slow
def test_many_pairs_and_groups_share_units(rng):
    effects, labels = rng.normal(size=12_000), (np.arange(9000), np.arange(3000, 12_000))
    x, y = (effects[own] + rng.normal(0, 0.1, 9000) for own in labels)
    assert jb.two_sample_test(x + 0.015, y, groups=labels, permutations=99).pvalue == 0.01
    assert jb.two_sample_test(x, y, groups=labels).pvalue > 0.001


def note(x, y):
    return dependence_note(*checked_pair(x, y, None)[:2])


def series(rng, memory, n=600):
    return np.convolve(rng.normal(size=n + 999), memory ** np.arange(1000), "valid")


def visits(rng, first=0):
    who = np.repeat(np.arange(50), 12)
    level = rng.normal(size=50)[who] + rng.normal(size=600)
    return pd.DataFrame({"who": first + who, "level": level, "other": rng.normal(size=600)})


def table(rng, n=600):
    site, a = rng.integers(40, size=n), rng.normal(size=n)
    columns = {"site": np.char.add("s", site.astype(str)), "a": a, "rank": rng.integers(5, size=n)}
    columns |= {"b": a + np.sin(site) + rng.normal(0, 0.3, n), "wave": np.sin(20 * a)}
    return pd.DataFrame(columns | {"rare": rng.random(n) < 0.01})


def test_alike_neighbours_are_noted(rng):
    for draw in (
        lambda: visits(rng),
        lambda: visits(rng)[["level"]],
        lambda: series(rng, 0.7),
        lambda: series(rng, 1),
        lambda: series(rng, 0.9) > 0,
        lambda: np.c_[np.sort(rng.random(600)), series(rng, 0.9)],
    ):
        assert "of x and of y" in note(draw(), draw())
    assert "rows of y are" in note(rng.normal(size=600), series(rng, 0.9))


@pytest.mark.parametrize("keys", [[], "a", "b", "site", ["rank", "a"], ["site", "rank", "b"]])
def test_sorted_and_shuffled_tables_get_no_note(keys, rng):
    for _ in range(5):
        x, y = table(rng).sort_values(keys), table(rng, 400).assign(b=lambda t: t.b + 1)
        assert not note(x, y)
        assert not note(y.sort_values(keys, ascending=False), x)


def test_trends_copies_and_groups_get_no_note(rng):
    x, y = rng.normal(size=(2, 600))
    assert not note(x + np.linspace(0, 5, 600), y + np.repeat([0, 3, 1], 200))
    assert not note(np.repeat(x[:120], 5), y)
    x, y = visits(rng)[["who", "level"]], visits(rng, 50)[["who", "level"]]
    assert not jb.two_sample_test(x, y, groups="who", permutations=19).note
    assert "groups=" in str(jb.two_sample_test(x.level, y.level, permutations=19))


@pytest.mark.slow
def test_few_pairs_keep_the_level_or_say_that_they_cannot(rng):
    def tested(subjects):
        labels = np.repeat(np.arange(subjects), 20)
        x, y = rng.normal(0, 0.5, (2, subjects))[:, labels] + rng.normal(size=(2, len(labels)))
        return jb.two_sample_test(x, y, groups=(labels, labels), permutations=99)

    tests = [tested(8) for _ in range(100)]
    assert sum(test.pvalue <= 0.05 for test in tests) <= 13
    assert not tests[0].note and "too few" in tested(3).note
