"""Rows that depend on each other."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxbreg as jb
from jaxbreg.estimators.inputs import checked_pair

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
