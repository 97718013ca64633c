"""Copies of rows, and the repeats that are not copies."""

import numpy as np
import pandas as pd
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg.data.copies import merge_copies
from jaxbreg.data.frames.table import as_table
from jaxbreg.data.inputs import checked_pair


def merged(x, y, groups=None):
    return merge_copies(*checked_pair(x, y, None, groups=groups)[:2])


def people(rng, n):
    age, town = rng.integers(18, 80, n), rng.choice([*"abcdefgh"], n)
    return pd.DataFrame({"age": age, "pay": rng.lognormal(10, 0.5, n).round(-1), "town": town})


DRAWS = {
    "continuous": lambda rng, n: rng.normal(size=(n, 1)),
    "one finely rounded column": lambda rng, n: rng.normal(size=(n, 1)).round(5),
    "rounded": lambda rng, n: rng.normal(size=(n, 3)).round(2),
    "rounded, in other units": lambda rng, n: 1.7e9 + 1e3 * rng.normal(size=(n, 3)).round(2),
    "whole numbers": lambda rng, n: rng.integers(5, size=(n, 14)),
    "answers": lambda rng, n: pd.DataFrame(rng.choice([*"abc"], (n, 20))),
    "people": people,
    "days": lambda rng, n: np.c_[rng.permutation(1200)[:n], rng.normal(size=n).round(2)],
}


@pytest.mark.parametrize("name", DRAWS)
def test_copies_are_merged(name, rng):
    x, y = DRAWS[name](rng, 200), DRAWS[name](rng, 1000)
    first, second = merged(x.take(rng.permutation(1000) % 200, axis=0), y)
    assert (len(first.points), first.size) == approx((200, 200), abs=8)  # a few tie by chance
    assert len(second.points) > 990


def heaped(rng, most, decimals=12):
    x, y = rng.uniform(0, most, (2, 2000)).round(decimals)
    x[:1000] = x[:1000].round()
    return x, y


def disjoint(rng):
    return [2 * rng.integers(500, size=5000) + odd for odd in (0, 1)]


def skewed(rng):
    p = np.tile([0.02, 1.98], 500) / 1000
    return [pd.Categorical(rng.choice(1000, 5000, p=own)) for own in (p, p[::-1])]


REPEATS = {
    "heaps": lambda rng: heaped(rng, 200),
    "sparse heaps": lambda rng: heaped(rng, 3000),
    "heaps among cents": lambda rng: heaped(rng, 200, 2),
    "heaps beside a flag": lambda rng: [np.c_[v, rng.random(2000) < 0.3] for v in heaped(rng, 200)],
    "heaps and what follows from them": lambda rng: [
        np.c_[v, 1.2 * v, np.sqrt(v)] for v in heaped(rng, 200)
    ],
    "disjoint codes": disjoint,
    "disjoint categories": lambda rng: [[f"S{code}" for code in own] for own in disjoint(rng)],
    "categories and their names": lambda rng: [
        pd.DataFrame({"sku": pd.Categorical(own), "name": pd.Categorical(7 * own)})
        for own in disjoint(rng)
    ],
    "a thousand categories": lambda rng: [pd.DataFrame({"c": own}) for own in skewed(rng)],
    "another grid": lambda rng: [rng.normal(size=1000).round(2) + step for step in (0, 0.005)],
}


@pytest.mark.parametrize("name", REPEATS)
def test_repeats_that_chance_explains_are_kept(name, rng):
    x, y = REPEATS[name](rng)
    assert [len(sample.points) for sample in merged(x, y)] == [len(x), len(y)]


def test_weights_add_up_and_groups_are_left_alone(rng):
    values, y = rng.normal(size=(2, 100))
    x, weights = np.r_[values, values[:50]], rng.random(150)
    first, _ = merged(jb.Sample(x, weights), y)
    assert first.weights == approx(np.bincount(np.arange(150) % 100, weights) / weights.sum())
    assert len(merged(x, y, (np.arange(150) // 3, None))[0].points) == 150


@pytest.mark.parametrize("groups", [None, (np.arange(900) // 3, None)])
def test_category_codes_do_not_show_which_rows_were_repeated(groups, rng):
    names = rng.permutation(600).astype(str)
    x, y = (people(rng, 300).assign(name=np.char.add("n", own)) for own in np.split(names, 2))
    first, second, encoding = checked_pair(x.take(np.arange(900) // 3), y, [*x], groups=groups)
    j = encoding.names.index("name")
    assert first.points[:, j].mean() == approx(second.points[:, j].mean(), abs=0.1)
    assert (encoding(as_table(y, "y"), "y") == second.points).all()
