"""Which columns `compare` uses, their sizes, and its report."""

import html.parser
import re
from xml.etree.ElementTree import tostring

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
from helpers import approx
from scipy import stats

import jaxbreg as jb
from jaxbreg.data.gaps import gaps_by_column, grid_note
from jaxbreg.data.pool import Pool
from jaxbreg.tables.compare import Pair
from jaxbreg.tables.report.pages import figure

N = 500
NAME, WORD = '<script>alert(1)</script> & "a"', "<img src=x onerror=alert(1)>"


def paired(x, y, columns=None, groups=None):
    return Pair.of({"x": x, "y": y}, columns, groups, ("x", "y"))


def day(rng, date):
    at = pd.Timestamp(date) + pd.to_timedelta(rng.integers(0, 86_400, N), unit="s")
    return pd.DataFrame({"at": at, "amount": rng.lognormal(size=N)})


class Page(html.parser.HTMLParser):
    """The names of a page's tags and attributes, and its pieces of text."""

    def __init__(self, source):
        super().__init__()
        self.names, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.names += [tag, *dict(attrs)]

    def handle_data(self, data):
        self.texts.append(data)


def test_a_date_that_only_names_the_batch_is_left_out(rng):
    x, y = day(rng, "2024-03-05"), day(rng, "2024-03-06")
    y.loc[:4, "at"] = x["at"][:5]  # These rows came late.
    found = jb.compare(x, y, permutations=99)
    assert (found.left_out, [column.name for column in found.columns]) == (["at"], ["amount"])
    assert found.distance.interval[0] < 0.1
    assert "at" in repr(found).splitlines()[-1].split()
    for pair in (
        paired(x, y, ["at", "amount"]),
        paired(x[["at"]], y[["at"]]),
        paired(x, day(rng, "2024-03-05 12:00")),
    ):
        assert "at" in pair.inputs.encoding.places and not pair.inputs.encoding.left_out


def test_years_and_times_of_day_name_a_batch_but_measurements_do_not(rng):
    def batch(k):
        seconds = pd.to_timedelta(3600 * (8 + k) + rng.integers(3600, size=N), "s")
        clock = (pd.Timestamp(0) + seconds).time
        times = {"surveyYear": 2016 + k, "month": 3 + k, "time": clock, "logged_at": clock}
        others = {"wait_time": seconds, "sales_per_day": 2016 + k, "years": 5 + k, "AT": k}
        return pd.DataFrame(times | others), times

    (x, times), (y, _) = batch(0), batch(1)
    assert paired(x, y).inputs.encoding.left_out == sorted(times)


def test_the_missing_cells_of_such_a_date_are_still_compared(rng):
    x, y = day(rng, "2024-03-05"), day(rng, "2024-03-06")
    y.loc[:99, "at"] = pd.NaT
    found = jb.compare(x, y, permutations=99)
    assert found.findings[0].text == "at is missing in 20.0% of y, against 0% of x."
    assert "(missing)" in Page(found.to_html()).texts


@pytest.mark.parametrize("frame", [pd.DataFrame, polars.LazyFrame, pyarrow.record_batch])
def test_a_column_that_a_table_lacks_is_a_finding(rng, frame):
    x, y = (frame({name: rng.normal(size=N) for name in names}) for names in ("abc", "bd"))
    pair = paired(jb.Sample(x, rng.random(N)), y)
    assert [*pair.inputs.encoding.places] == ["b"]
    assert not pair.inputs.samples[0].equally_weighted
    assert [(f.columns, f.shares) for f in pair.absent] == [(("a", "c"), (1, 0)), (("d",), (0, 1))]
    assert [f.columns for f in paired(x, y, ["a", "b"]).absent] == [("a",)]
    with pytest.raises(ValueError, match="no column 'e'"):
        paired(x, y, ["b", "e"])


def test_the_gaps_are_scipys(rng):
    x, y = (pd.DataFrame({"v": rng.gamma(k, size=N).round(1), "w": "word"}) for k in (2, 3))
    x.loc[:49, "v"], weights = np.nan, rng.random(N)

    def gaps(y):
        inputs = paired(x, y).inputs
        return gaps_by_column(Pool(*inputs.samples), inputs.encoding)

    assert [*gaps(y)] == ["v"] and not gaps(y.assign(v=np.nan))
    assert gaps(y)["v"].ks == approx(stats.ks_2samp(x.v.dropna(), y.v).statistic)
    truth = stats.wasserstein_distance(x.v.dropna(), y.v, None, weights)
    assert gaps(jb.Sample(y, weights))["v"].wasserstein == approx(truth)


def test_bands_that_move_a_little_get_a_small_size_and_a_note(rng):
    x, y = rng.integers(20, size=(2, N)) + np.array([[0], [0.01]])
    found = jb.compare(x, y, permutations=99)
    (column,) = found.columns
    assert column.l1 > 1.8 and column.wasserstein == approx(stats.wasserstein_distance(x, y))
    assert "different grids" in found.distance.note
    assert "different grids" in jb.l1_distance(x, y).note


def test_there_is_no_note_on_grids_for_other_large_distances(rng):
    many, few = rng.integers(300, size=20_000), rng.integers(300, size=60)
    for x, y in (rng.normal(size=(2, N)), (many, few), (many, many + 400.5), (few > 99, few * 0)):
        inputs = paired(x, y).inputs
        assert not grid_note(2, Pool(*inputs.samples), inputs.encoding, rng)


def test_the_page_stands_alone_and_users_text_stays_text(rng):
    x, y = (
        pd.DataFrame(
            {NAME: rng.choice([WORD, "b\u202e"], N, p=[p, 1 - p]), "v": rng.normal(p, 0.5, N)}
        )
        for p in (0.2, 0.7)
    )
    weights = np.arange(N) % 2
    found = jb.compare(jb.Sample(x, weights), y.assign(w=1), permutations=99, names=("<i>", "{y}"))
    source = found.to_html()
    page = Page(source)
    assert source == found._repr_html_()
    assert not {"script", "img", "link", "src", "href", "onerror"} & set(page.names)
    assert not re.search(r"url\(|@import|://|\u202e", source)
    assert {"<i> and {y} differ", NAME, WORD, *map(str, found.findings)} <= set(page.texts)
    assert page.names.count("figure") == len(found.findings) >= 3
    row = int(np.nanargmax(found.log_ratios[0].round(9)))
    assert f"{x.v[row]:.14g}" in page.texts[page.texts.index(str(row)) :][:4]


@pytest.mark.parametrize(
    "column",
    [
        lambda z: z,
        lambda z: np.exp(3 * z),
        lambda z: np.sinh(3 * z),
        lambda z: z * 1e-300,
        lambda z: z * 1e300,
        lambda z: 2**60 + (z * 50).astype(int),
        lambda z: pd.to_datetime(z * 4000, unit="D"),
        lambda z: pd.to_datetime(z / 20, unit="s"),
        lambda z: pd.to_timedelta(np.exp(6 + z), unit="s"),
        lambda z: pd.to_timedelta(40_000 + 5000 * z, unit="s"),
    ],
)
def test_a_histograms_ticks_lie_apart_on_its_axis(rng, column):
    x, y = (pd.DataFrame({"v": column(rng.normal(mean, 1, N))}) for mean in (0, 1))
    chart = tostring(
        figure(jb.Finding("moved", ("v",), "", 0, (0, 0), 0, {}), paired(x, y)), "unicode"
    )
    lefts, labels = zip(*re.findall(r'left:([-\d.]+)%">(.*?)<', chart), strict=True)
    lefts = np.array(lefts, float)
    assert len(set(labels)) == len(labels) >= 2 and "nan" not in chart
    assert lefts.min() >= 0 and lefts.max() <= 100 and np.diff(lefts).min() > 15
