"""The plots of samples and results show the right numbers."""

import numpy as np
import pandas as pd
import pytest
from helpers import approx
from matplotlib.figure import Figure
from scipy import stats

import jaxbreg as jb


@pytest.fixture
def ax():
    return Figure().subplots()


def test_histograms_leave_out_a_wild_value(pair, ax):
    assert jb.plot_samples(np.append(pair[0], 1e6), pair[1], ax=ax) is ax
    for patch, mean in zip(ax.patches, (0, 1), strict=True):
        heights, edges, _ = patch.get_data()
        assert heights == approx(stats.norm.pdf((edges[1:] + edges[:-1]) / 2, mean), abs=0.12)


def test_the_ratio_and_the_difference(pair, ax):
    at, ratio = jb.plot_ratio(*pair, ax=ax).lines[0].get_data()
    assert np.log(ratio) == approx(0.5 - at, abs=0.35)
    at, gap = jb.plot_difference(*pair, ax=Figure().subplots()).lines[0].get_data()
    assert gap == approx(stats.norm.pdf(at) - stats.norm.pdf(at, 1), abs=0.05)


def test_categories_are_bars_with_plain_labels(ax):
    x, y = (pd.DataFrame({"$a^$": n * ["$b^$"] + (100 - n) * [None], "v": 1.0}) for n in (80, 50))
    jb.plot_difference(x, y, "$a^$", ax=ax).figure.draw_without_rendering()
    assert [bar.get_height() for bar in ax.patches] == approx([0.3, -0.3])
    assert [text.get_text() for text in ax.get_xticklabels()] == ["$b^$", "(missing)"]


def test_weights_and_balance(pair, ax):
    found = jb.importance_weights(source=pair[0], target=pair[1])
    assert [p.get_data()[0].sum() for p in jb.plot_weights(found, ax=ax).patches] == approx([1, 1])
    before, after, _ = jb.plot_balance(found, ax=Figure().subplots()).lines
    assert [*before.get_xdata(), *after.get_xdata()] == approx([1, 0], abs=0.1)
