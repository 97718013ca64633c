"""One reference against many, in Python and as a command."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import approx
from matplotlib.figure import Figure
from statsmodels.stats.multitest import multipletests

import jaxbreg as jb
from jaxbreg.cli.main import main
from jaxbreg.tables.compare_many import SampleDistance, holm
from jaxbreg.tables.files.samples import read_samples
from jaxbreg.tables.files.source import Reading


@pytest.fixture
def months(rng, tmp_path, monkeypatch):
    """Also as 9.csv and so on, and together as all.csv. Only the 11th has moved."""
    monkeypatch.chdir(tmp_path)
    made = {
        month: pd.DataFrame(
            {"noise": rng.normal(size=n).round(4), "price": rng.normal(month == 11, 1, n).round(4)}
        )
        for month, n in {9: 500, 10: 500, 11: 500, 12: 1}.items()
    }
    for month, frame in made.items():
        frame.to_csv(f"{month}.csv", index=False)
    labelled = [frame.assign(month=f"2024-{month}") for month, frame in made.items()]
    pd.concat(labelled[::-1]).to_csv("all.csv", index=False)
    return made


@pytest.fixture
def run(capsys):
    def run(arguments, status=0):
        assert main(["compare", *arguments.split()]) == status
        return capsys.readouterr()

    return run


def test_each_row_is_that_of_its_own_comparison(months, run):
    found = json.loads(run("all.csv --by month --json").out)
    assert found["reference"] == {"name": "2024-9", "rows": 500}
    same, moved, small = found["groups"]
    assert [group["name"] for group in found["groups"]] == ["2024-10", "2024-11", "2024-12"]
    alone = json.loads(run("9.csv 11.csv --json").out)
    assert (moved["l1"], moved["interval"]) == (alone["l1"], alone["interval"])
    assert moved["interval"][0] < 0.766 < moved["interval"][1]
    assert (moved["pvalue"], moved["column"], same["column"]) == (
        2 * alone["pvalue"],
        "price",
        None,
    )
    assert (small["rows"], small["l1"], small["pvalue"]) == (1, None, None)
    assert "at least 2 rows" in small["note"]

    of_files = json.loads(run("9.csv 10.csv 11.csv 12.csv --json", 2).out)["groups"]
    assert [g | {"name": ""} for g in of_files] == [g | {"name": ""} for g in found["groups"]]
    rows = jb.compare_many(months[9], [months[10], months[11], months[12]])
    assert [row.l1 for row in rows] == approx([same["l1"], moved["l1"], np.nan], nan_ok=True)
    assert "sample 2 has one row" in rows[2].note


def test_the_text_the_plot_and_the_exit_status(months, run):
    output, notes = run("all.csv --by month --fail-above 0.3 --plot p.svg --report r.html", 1)
    row, finding = (line for line in output.splitlines() if "2024-11" in line)
    assert row.endswith("price") and "price moved up" in finding
    assert "Not compared" in output
    assert notes.endswith("above 0.3 for month = 2024-11\n")
    assert "2024-12" in Path("p.svg").read_text("utf-8")
    page = Path("r.html").read_text("utf-8")
    assert finding.split(": ", 1)[1] in page and "<svg" in page and "Not compared" in page
    assert page.count("Wasserstein</th>") == page.count("least like the reference") == 1
    run("all.csv --by month --fail-above 0.3 --permutations 19", 1)  # too few to reach 5%
    assert (
        "month = 2024-11, 500" in run("all.csv --by month --reference 2024-11 --fail-above 1").out
    )


def test_a_file_that_does_not_fit_gets_a_row_and_fails_the_command(months, run):
    months[10].drop(columns="price").to_csv("short.csv", index=False)
    months[10].assign(price="dear").to_csv("words.csv", index=False)
    months[10][:0].to_csv("empty.csv", index=False)
    output, notes = run("9.csv short.csv 11.csv empty.csv words.csv --json", 2)
    short, moved, empty, words = json.loads(output)["groups"]
    assert (short["findings"][0]["kind"], short["column"]) == ("absent", "price")
    assert "'dear'" in words["note"]
    assert (moved["pvalue"], empty["rows"]) == (0.002, 0)
    assert "empty.csv and words.csv could not be compared" in notes
    run("9.csv 10.csv empty.csv --fail-above 1", 2)
    run("9.csv 10.csv short.csv --fail-above 1", 1)


def test_weights_and_groups_follow_their_rows(months, run, rng):
    frames = [
        months[month].assign(w=rng.uniform(1, 3, 500).round(2), g=np.arange(500) // 5 + 100 * month)
        for month in (9, 10, 11)
    ]
    pd.concat(dict(enumerate(frames)), names=["k"]).droplevel(1).to_csv("all.csv")
    found = json.loads(run("all.csv --by k --weights w --groups g --json").out)["groups"][1]
    x, y = (jb.Sample(frame.drop(columns="w"), frame.w) for frame in frames[::2])
    assert found["interval"] == approx(jb.l1_distance(x, y, groups="g").interval)


@pytest.mark.parametrize(
    "order",
    [
        "2023-12|2024-9|2024-10|2024-11",
        "-10|-2|0.25|0.5|9|10|unknown|(missing)",
        "January|February|March|April|Sept|December",
        "AUS|BRA|MAR|SAT|USA",
        "Nov 2023|Dec 2023|Jan 2024",
        "Q3 2023|Q4 2023|Q1 2024",
        "31/12/2023|01/02/2024|13/02/2024",
        "Mon|Tuesday|Fri|Sun",
        "batch 2|Batch 9|batch 10",
        "0-4|5-14|15-64|65+",
        "9:00|10:00|14:30",
        "01/01/2024|01/02/2024",
        "a|b|(missing)",
    ],
)
def test_groups_come_in_their_natural_order(order, tmp_path):
    cells = [label.replace("(missing)", "") for label in order.split("|")]
    pd.DataFrame({"k": 2 * cells[::-1], "v": 1}).to_csv(tmp_path / "a.csv", index=False)
    parts = read_samples([tmp_path / "a.csv"], Reading(by="k"))
    assert "|".join(part.label for part in parts) == order


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("all.csv --by noise", "2 to 501 values. 'noise' has 1,4"),
        ("12.csv --by noise", "'noise' has 1:"),
        ("all.csv --by month --reference May", "not a value of 'month': 2024-9, 2024-10"),
        ("all.csv --by month --reference 2024-12", "has 1. Choose another --reference"),
        ("9.csv 10.csv --reference 10", "the first is the reference"),
        ("9.csv 10.csv 11.csv --by price", "or one file and --by"),
        ("9.csv 12.csv 12.csv", "Nothing can be compared"),
        ("9.csv - -", "Standard input can be only one"),
        ("9.csv 10.csv 11.csv --sheet a --sheet b", "once for each of the 3 files"),
    ],
)
def test_bad_input_exits_with_2(arguments, message, months, run):
    assert message in run(arguments, 2).err


def test_bad_arguments_are_named(pair):
    x, y = pair
    with pytest.raises(TypeError, match="a dict or a list"):
        jb.compare_many(x, y)
    with pytest.raises(ValueError, match="from 1 to 500, not 501"):
        jb.compare_many(x, 501 * [y])
    with pytest.raises(ValueError, match="3 sets of labels"):
        jb.compare_many(x, [y, y], groups=(x, y))
    with pytest.raises(ValueError, match="the reference holds NaN"):
        jb.compare_many(x * np.nan, [y, y])


def test_the_adjustment_is_holms(rng):
    pvalues = np.r_[rng.uniform(size=20) ** 4, 0.001, 0.001]
    assert holm(pvalues) == approx(multipletests(pvalues, method="holm")[1], abs=1e-11)


@pytest.mark.parametrize("count", [3, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", ["{}", "exports/of the northern region/sales_{}.csv", "{} $\\WW{{ " * 9]
)
def test_labels_neither_collide_nor_repeat(count, name):
    found = [[jb.Finding("moved", (f"$\\{k} " * 9,), "", 1, (0, 1), 0, {})] for k in range(7)]
    rows = [
        SampleDistance(name.format(*9 * [k]), 1, (0.5, 1.5), 0.01, found[k % 7])
        for k in range(count)
    ]
    figure = Figure(layout="constrained")
    ax = jb.plot_many(rows, ax=figure.add_subplot())
    figure.draw_without_rendering()
    ticks = [tick for tick in ax.get_xticklabels() if tick.get_text()]
    assert len({tick.get_text() for tick in ticks}) == len(ticks) >= min(count, 10)
    boxes = [tick.get_window_extent() for tick in ticks]
    assert all(left.x1 <= right.x0 for left, right in itertools.pairwise(boxes))


@pytest.mark.slow
def test_one_moved_sample_stands_out_among_200(rng):
    samples = [*rng.normal(size=(199, 100)), rng.normal(1, 1, 100)]
    *same, moved = jb.compare_many(rng.normal(size=2000), samples)
    assert moved.pvalue == 0.01
    assert sum(row.pvalue <= 0.05 for row in same) <= 1
    # 10 are expected, with a standard deviation of 3.
    assert sum(row.test.pvalue <= 0.05 for row in same) <= 22
    assert sum(row.test.permutations == 199 for row in same) > 160
