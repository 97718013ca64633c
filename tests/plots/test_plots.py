"""The plots of samples and results show the right numbers."""

import itertools

import numpy as np
import pandas as pd
import pytest
from helpers import approx
from matplotlib import dates
from matplotlib.figure import Figure
from scipy import stats

import jaxbreg as jb
from jaxbreg.plots.text import font_for, labels
from jaxbreg.tables.compare import ColumnDistance, Comparison

TEAMS = "sales", "billing", "returns", "support", "shipping", "legal"
LONG_NAMES = {
    "ends": [f"satisfaction_with_the_service_in_the_quarter_{k}" for k in range(12)],
    "middles": [
        f"Customer satisfaction with the {team} team in the last quarter" for team in TEAMS
    ],
    "both": [f"{30 * 'W'}{a}{30 * 'M'}{b}{30 * 'W'}" for a in "123" for b in "123"],
    "symbols": ["от $5 до $10 за штуку", "от $5 до $20 за штуку", "two\nlines", "two lines"],
}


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
    drawn = np.isfinite(ratio)
    assert drawn[np.abs(at - 0.5) < 2.5].all()
    assert np.log(ratio[drawn]) == approx(0.5 - at[drawn], abs=0.35)
    at, gap = jb.plot_difference(*pair, ax=Figure().subplots()).lines[0].get_data()
    assert gap == approx(stats.norm.pdf(at) - stats.norm.pdf(at, 1), abs=0.05)


def test_a_ratio_is_drawn_only_as_far_as_the_rows_support_it(pair, ax):
    curve, below, above, _ = jb.plot_ratio(pair[0], pair[1] + 20, names=("a", "b"), ax=ax).lines
    at = np.r_[curve.get_xdata()[np.isfinite(curve.get_ydata())], below.get_xdata()]
    assert not ((at > 5) & (at < 16)).any()
    assert above.get_xdata().max() < 5 < 16 < below.get_xdata().min()
    assert 1e-3 < ax.get_ylim()[0] < below.get_ydata()[0] < 0.02
    assert 1e3 > ax.get_ylim()[1] > above.get_ydata()[0] > 50
    assert ax.get_ylabel() == "ratio\na / b"


@pytest.mark.parametrize(("step", "digits"), [(1, 1), (0.1, 2), (5000, 9)])
def test_heaps_stay_in_the_histogram(step, digits, pair, ax):
    x, y = (56 + each for each in pair)
    expected = [np.histogram(each, np.arange(54.5, 59))[0] / 1000 for each in (x, y)]
    is_fine = (np.arange(1000) % 10 == 0) & (np.abs([x, y] - np.round([x, y])) < 0.4)
    x, y = np.where(is_fine, np.round([x, y], digits), np.round([x, y])) * step
    edges = jb.plot_samples(x, y, ax=ax).patches[0].get_data().edges / step
    assert not ax.child_axes
    assert np.diff(edges) == approx(np.ones(len(edges) - 1))
    assert bin_shares(ax)[:, np.abs(edges[:-1] - 56) < 2] == approx(np.array(expected))
    if step == 1:
        at, gap = jb.plot_difference(x, y, ax=Figure().subplots()).lines[0].get_data()
        assert (gap * np.sign(56.5 - at))[np.abs(at - 56.5) > 0.3].min() > -0.01
        assert gap == approx(stats.norm.pdf(at, 56) - stats.norm.pdf(at, 57), abs=0.1)


def test_point_masses_leave_a_heaped_histogram(rng, ax):
    x = np.r_[rng.integers(20, 30, 1000), rng.uniform(20, 29, 100), 900 * [0], 700 * [24.37]]
    assert [*side_bars(jb.plot_samples(x, x, ax=ax))] == ["0", "24.37"]
    assert ax.patches[0].get_data().edges == approx(np.arange(19.5, 30))


def test_categories_are_bars_with_plain_labels(ax):
    x, y = (pd.DataFrame({"$a^$": n * ["$b^$"] + (100 - n) * [None], "v": 1.0}) for n in (80, 50))
    jb.plot_difference(x, y, "$a^$", ax=ax).figure.draw_without_rendering()
    assert [bar.get_height() for bar in ax.patches] == approx([0.3, -0.3])
    assert [text.get_text() for text in ax.get_xticklabels()] == ["$b^$", "(missing)"]
    assert ax.get_ylabel() == "difference in share\nx − y"
    legend = ax.get_legend()
    assert [text.get_text() for text in legend.texts] == ["more in x", "more in y"]
    assert [p.get_facecolor() for p in legend.get_patches()] == [
        bar.get_facecolor() for bar in ax.patches
    ]


def test_weights_and_balance(pair, ax):
    result = jb.importance_weights(source=pair[0], target=pair[1])
    assert [p.get_data()[0].sum() for p in jb.plot_weights(result, ax=ax).patches] == approx([1, 1])
    before, after, _ = jb.plot_balance(result, ax=Figure().subplots()).lines
    assert [*before.get_xdata(), *after.get_xdata()] == approx([1, 0], abs=0.1)


def labels_in_view(axis):
    low, high = sorted(axis.get_view_interval())
    ticks = zip(axis.get_majorticklocs(), axis.get_ticklabels(), strict=True)
    return [text for at, text in ticks if low <= at <= high]


def drawn_texts(ax):
    """The ticks, labels and title in view, which must lie apart and inside the figure."""
    ax.figure.draw_without_rendering()
    texts = [ax.title]
    for each in ax, *ax.child_axes:
        for axis in (axis for axis in (each.xaxis, each.yaxis) if axis.get_visible()):
            texts += [axis.label, axis.get_offset_text(), *labels_in_view(axis)]
    boxes = [(text.get_text(), text.get_window_extent()) for text in texts if text.get_text()]
    for (first, box), (second, other) in itertools.combinations(boxes, 2):
        assert not box.overlaps(other), (first, second)
    for text, box in boxes:
        assert all(ax.figure.bbox.padded(1).contains(*corner) for corner in box.corners()), text
    return [text for text, _ in boxes]


def bin_shares(ax):
    """The area that each sample covers in each bin, in the units that the label names."""
    scale, unit = ax.xaxis.get_transform(), 1
    if ax.get_xscale() == "asinh":
        unit = scale.linear_width * np.log(10)
    data = (patch.get_data() for patch in ax.patches)
    return np.array(
        [heights * np.diff(scale.transform(edges)) / unit for heights, edges, _ in data]
    )


def side_bars(ax):
    (panel,) = ax.child_axes
    heights = np.reshape([bar.get_height() for bar in panel.patches], (2, -1)).T
    return dict(zip((text.get_text() for text in panel.get_xticklabels()), heights, strict=True))


@pytest.mark.parametrize("size", [(6.4, 4.8), (3, 2.4)])
@pytest.mark.parametrize("kind", LONG_NAMES)
def test_long_names_lie_apart_and_differ(kind, size):
    names = LONG_NAMES[kind]
    frame = pd.DataFrame({names[0]: 5 * names})
    columns = [ColumnDistance(name, 0.1, (0.05, 0.15), 0.5) for name in names]
    bars, rows = (Figure(size, layout="constrained").subplots() for _ in range(2))
    jb.plot_samples(frame, frame, names=names[:2], ax=bars)
    jb.plot_columns(Comparison(None, None, columns, None, [], [], None), ax=rows)
    for ax, axis in (bars, bars.xaxis), (rows, rows.yaxis):
        drawn_texts(ax)
        assert len({text.get_text() for text in axis.get_ticklabels()}) == len(names)
    assert len({text.get_text() for text in bars.get_legend().texts}) == 2


def test_a_short_name_keeps_the_part_that_differs():
    for team, text in zip(TEAMS, labels(LONG_NAMES["middles"], 20), strict=True):
        assert team in text
        assert len(text) <= 20
    assert [text[-2:] for text in labels(LONG_NAMES["ends"], 12)[9:]] == ["_9", "10", "11"]


def test_a_letter_that_the_font_lacks_comes_from_another():
    assert len(font_for(["plain, и кириллица"], 10).get_family()) == 1
    assert len(font_for(["\N{MATHEMATICAL BOLD FRAKTUR CAPITAL A}"], 10).get_family()) == 2


@pytest.mark.parametrize(
    ("law", "scale"),
    [
        (stats.lognorm(2, scale=3e4), "log"),
        (stats.pareto(1, scale=1e-6), "log"),
        (stats.t(0.5, scale=100), "asinh"),
        (stats.nbinom(0.4, 0.002), "asinh"),
        (stats.norm(1.7e9), "linear"),
    ],
)
def test_amounts_spread_over_bins_whose_areas_are_their_shares(law, scale, rng):
    x, y = law.rvs((2, 3000), random_state=rng)
    ax = jb.plot_samples(x, y, ax=Figure((3, 2.4), layout="constrained").subplots())
    assert ax.get_xscale() == scale
    shares, edges = bin_shares(ax), ax.patches[0].get_data().edges
    assert shares.max() < 0.2
    assert shares.sum(1).min() > 0.95
    assert np.abs(shares - np.diff(law.cdf(edges))).max() < 5 * (0.2 / 3000) ** 0.5
    drawn_texts(ax)


def test_point_masses_missing_cells_and_far_rows_get_bars(rng):
    x = rng.lognormal(5, 1.5, 2000)
    x[:1200], x[1200:1300], x[1300:1400] = 0, -999, np.nan
    weights = 1 + 2.0 * (x == -999)
    y = pd.DataFrame({"v": rng.lognormal(5, 1.5, 2000)})
    ax = Figure((4, 3), layout="constrained").subplots()
    jb.plot_samples(jb.Sample(pd.DataFrame({"v": x}), weights), y, ax=ax)
    bars = side_bars(ax)
    assert [*bars] == ["-999", "0", "(missing)"]
    assert np.array([*bars.values()]) * 2200 == approx(np.array([[300, 0], [1200, 0], [100, 0]]))
    assert bin_shares(ax).sum(1) == approx([600 / 2200, 1], abs=0.005)
    assert bin_shares(ax).max() < 0.1
    drawn_texts(ax)

    heights = rng.normal(170, 8, 2000)
    ax = jb.plot_samples(heights, np.r_[heights[100:], heights[:100] / 100], ax=Figure().subplots())
    ((name, shares),) = side_bars(ax).items()
    assert name.startswith("≤1")
    assert shares == approx([0, 0.05], abs=0.003)


@pytest.mark.parametrize("layout", [None, "tight", "constrained"])
def test_the_bars_stay_in_their_axes_place_under_any_layout(layout, pair):
    x = pd.DataFrame({"v": np.r_[pair[0], 100 * [np.nan]]})
    ax, neighbour = Figure(layout=layout).subplots(1, 2)
    jb.plot_samples(x, x, ax=ax).figure.draw_without_rendering()
    (panel,) = ax.child_axes
    assert ax.bbox.x1 < panel.bbox.x0 < panel.bbox.x1 < neighbour.bbox.x0
    assert panel.bbox.x1 - ax.bbox.x0 == approx(neighbour.bbox.width)


def test_rounded_values_fill_their_bins_evenly(ax):
    x = np.repeat(np.arange(77) / 10, 20)
    shares = bin_shares(jb.plot_samples(x, x, ax=ax))[0]
    assert shares[:-1] == approx(np.full(len(shares) - 1, shares[0]))


@pytest.mark.parametrize(
    ("unit", "tick", "text"),
    [("s", "2021-03-04T00:10", "00:10"), ("h", "2021-04", "Apr"), ("D", "2022", "2022")],
)
def test_dates_have_round_ticks(unit, tick, text):
    days = pd.Series(pd.Timestamp("2021-03-04") + pd.to_timedelta(np.arange(900), unit))
    ax = jb.plot_samples(days, days, ax=Figure((4, 3), layout="constrained").subplots())
    assert "value" in drawn_texts(ax)
    places = {label.get_text(): label.get_position()[0] for label in labels_in_view(ax.xaxis)}
    assert len(places) > 1
    assert places[text] == approx(dates.date2num(np.datetime64(tick)), abs=1e-8)
    assert bin_shares(ax).sum(1) == approx([1, 1], abs=0.01)


def test_dates_reach_the_ends_of_the_calendar():
    days = np.linspace(*np.array(["0001", "9999-12-31"], "M8[D]").astype(int), 99).astype("M8[D]")
    ax = jb.plot_samples(days, days, ax=Figure().subplots())
    assert sum(map(str.isdecimal, drawn_texts(ax))) > 3


@pytest.mark.parametrize(
    ("mean", "deviation"), [(250_000, 40_000), (1.7e9, 1), (-3e-4, 1e-4), (0, 1e20), (2020, 3)]
)
def test_a_tick_and_any_offset_give_the_value(mean, deviation, rng):
    x = pd.DataFrame({"a name as long as the axis": rng.normal(mean, deviation, 500)})
    ax = jb.plot_samples(x, x, ax=Figure((3, 2.4), layout="constrained").subplots())
    drawn_texts(ax)
    offset, ticks = ax.xaxis.get_offset_text().get_text(), labels_in_view(ax.xaxis)
    factor, _, origin = offset.replace("−", "-").partition("+")
    assert len(ticks) > 1
    for tick in ticks:
        written = float(tick.get_text().replace("−", "-").replace("k", "e3"))
        value = written * float(factor or 1) + float(origin or 0)
        assert value == approx(tick.get_position()[0], abs=1e-6 * deviation)


def test_the_bars_say_what_they_leave_out(ax):
    kinds = pd.Series(np.repeat([f"kind {k}" for k in range(48)], 5), dtype="category")
    assert (
        jb.plot_samples(kinds, kinds, ax=ax).get_xlabel().endswith("12 of 48 values, 25% of rows")
    )


@pytest.mark.slow
def test_the_three_plots_of_a_skewed_column_agree(rng):
    x, y = 10 ** rng.normal(3, 1, 4000), 10 ** rng.normal(4, 1, 4000)
    y[:2000] = 0
    axes = Figure((4, 8), layout="constrained").subplots(3)
    for ax, plot in zip(axes, (jb.plot_samples, jb.plot_difference, jb.plot_ratio), strict=True):
        drawn_texts(plot(x, y, ax=ax))
        assert (ax.get_xscale(), ax.get_xlim()) == ("log", axes[0].get_xlim())
    at, gap = axes[1].lines[0].get_data()
    p, q = stats.norm.pdf(np.log10(at), 3), stats.norm.pdf(np.log10(at), 4) / 2
    assert gap == approx(p - q, abs=0.05)
    bulk = np.minimum(p, q) > 0.05
    assert np.log(axes[2].lines[0].get_ydata()[bulk]) == approx(np.log(p / q)[bulk], abs=0.4)
    # The ratio at 0 is a dot, or a marker if it is beyond what the samples can resolve.
    assert (
        np.nanmax(np.hstack([mark.get_ydata() for mark in axes[2].child_axes[0].lines[:3]])) < 0.01
    )
