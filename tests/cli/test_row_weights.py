"""`--weights` and `--groups`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg.cli.main import main
from jaxbreg.data.inputs import checked_pair
from jaxbreg.tables.files.samples import read_samples
from jaxbreg.tables.files.source import Reading

N = 500


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(capsys):
    def report(arguments, **frames):
        for name, frame in frames.items():
            frame.to_csv(f"{name}.csv", index=False)
        assert main(["compare", *arguments.split(), "--json", "--permutations", "99"]) == 0
        output, notes = capsys.readouterr()
        return json.loads(output) | {"notes": notes}

    return report


def counted(frame):
    return frame.value_counts(dropna=False).rename("w").reset_index()


def read(frames, **options):
    paths = [Path(f"{k}.csv") for k in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        frame.to_csv(path, index=False)
    return read_samples(paths, Reading(**options))


def left_out(frames, **options):
    a, b = read(frames, **options)
    return [*a.left_out, *checked_pair(a.sample, b.sample, None)[2].left_out]


@pytest.mark.parametrize("command", ["compare", "weights --out out.csv"])
@pytest.mark.parametrize("name", ["n", "count", "wt"])
def test_whole_weights_get_a_question_under_any_name(name, command, capsys):
    Path("a.csv").write_text(f"v,{name}\n1,3\n2,1.0\n3,2\n")
    assert main([*command.split(), "a.csv", "a.csv", "--weights", name]) == 2
    message = capsys.readouterr().err
    assert "--weights-are counts" in message
    assert "--weights-are sampling" in message


@pytest.mark.parametrize(
    ("first", "second", "weights_are", "size"),
    [
        ([1, 1, 4], [1, 2, 3], "counts", 6),
        ([1, 1, 4], [1, 2, 3], "sampling", 2),
        ([0.5, 0.5, 2], [1, 2, 3], None, 2),
        ([1, 1, 4], [1, 2, 2.5], None, 2),
        ([1, 0, 1], [1, 1, 1], None, 2),
    ],
)
def test_the_option_or_a_fraction_says_what_weights_are(first, second, weights_are, size):
    frames = [pd.DataFrame({"v": [1, 2, 4], "count": weights}) for weights in (first, second)]
    parts = read(frames, weights="count", weights_are=weights_are)
    assert parts[0].size == approx(size)


@pytest.mark.parametrize("weights_are", ["counts", "sampling"])
def test_a_row_for_each_age_is_no_numbering_of_the_rows(weights_are, rng):
    age = np.arange(100)
    for others in {}, {"band": age // 10}, {"born": 2024 - age}, {"rate": rng.random(100)}:
        frame = pd.DataFrame({"age": age, "n": 101 - age} | others)
        assert left_out([frame, frame], weights="n", weights_are=weights_are) == []


def test_a_numbered_table_of_counts_loses_only_its_numbers():
    frame = pd.DataFrame({"row": range(1, 51), "age": range(20, 120, 2), "n": 7})
    assert left_out([frame, frame], weights="n", weights_are="counts") == ["row"]


@pytest.mark.slow
def test_counts_give_the_answer_of_their_raw_rows(report, rng):
    a, b = (
        pd.DataFrame({"k": rng.binomial(6, p, N), "c": rng.choice([*"xyz"], N)}) for p in (0.5, 0.6)
    )
    raw = report("a.csv b.csv", a=a, b=b)
    both = pd.concat([counted(a).assign(side=1), counted(b).assign(side=2)])
    both["line"] = range(len(both))  # the raw rows have no such column
    for arguments in "ca.csv cb.csv", "ca.csv b.csv", "both.csv --by side --ignore w":
        options = f"{arguments} --weights W --weights-are counts"
        result = report(options, ca=counted(a), cb=counted(b), both=both)
        assert [result["l1"], *result["interval"]] == approx(
            [raw["l1"], *raw["interval"]], abs=0.03
        )
        assert [column["name"] for column in result["columns"]] == ["k", "c"]
        assert (result["samples"][0]["size"], result["pvalue"]) == (N, 0.01)
        assert ("b.csv: no column 'W'" in result["notes"]) == (arguments == "ca.csv b.csv")


def test_survey_weights_undo_a_design_and_carry_into_new_weights(report, rng, capsys):
    """Both are N(0, 1) once weighted, but b drew its upper half four times as often."""
    a = pd.DataFrame({"v": rng.normal(size=N), "w": 1000.5})
    signs = rng.choice([-1, 1], N, p=[0.2, 0.8])
    b = pd.DataFrame({"v": signs * abs(rng.normal(size=N)), "w": np.where(signs > 0, 1000, 4000)})
    assert report("a.csv b.csv --ignore w", a=a, b=b)["interval"][0] > 0.3
    result = report("a.csv b.csv --weights w --columns v --plot p.png")
    assert result["interval"][0] == 0 < 0.1 < result["interval"][1]
    assert result["samples"][1]["size"] == approx(b.w.sum() ** 2 / (b.w**2).sum())

    assert main(["weights", "b.csv", "a.csv", "--weights", "w", "--out", "out.csv"]) == 0
    written = pd.read_csv("out.csv")
    assert written.w.equals(b.w)
    assert np.average(written.v > 0, weights=written.weight) == approx(0.5, abs=0.07)


def test_groups_are_those_of_python_and_the_note_names_the_option(report, rng):
    a, b = (
        pd.DataFrame(
            {
                "subject": np.repeat(np.arange(25), 20) + first,
                "v": (np.repeat(rng.normal(size=25), 20) + rng.normal(0, 0.2, N)).round(4),
            }
        )
        for first in (0, 25)
    )
    note = report("a.csv b.csv --ignore subject", a=a, b=b)["note"]
    assert "rows of A and of B" in note
    assert "with --groups" in note
    expected = jb.compare(a, b, groups="subject", permutations=99)
    both = pd.concat([a.assign(side=1), b.assign(side=2)])
    for arguments in "a.csv b.csv", "both.csv --by side --columns v":
        result = report(f"{arguments} --groups subject", both=both)
        assert result["interval"] == approx(expected.distance.interval)
        assert result["pvalue"] == expected.test.pvalue
        assert "--groups" not in result["note"]
    assert "25 values of 'subject' in a.csv" in report("a.csv a.csv --groups subject")["notes"]


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("-2", "--weights w", "b.csv, line 4, column 'w': it is -2"),
        ("", "--weights w", "b.csv, line 4, column 'w': it is missing"),
        ("many", "--weights w", "b.csv, line 4, column 'w': it is 'many'"),
        ("inf", "--weights w", "b.csv, line 4, column 'w': it is inf"),
        ("0.5", "--weights w --weights-are counts", "line 4, column 'w': it is 0.5, and a count"),
        ("0", "--weights w --weights-are sampling", "b.csv needs at least 2 rows of weight above"),
        ("1", "--weights w --weights-are counts", "b.csv needs at least 2 observations, and has 1"),
        ("1", "--weights ww", "Did you mean 'w'"),
        ("1", "--weights-are counts", "needs --weights"),
        ("1", "--weights w --groups W", "each need a column of their own"),
        ("1", "--weights w --weights-are counts --groups v", "cannot have --groups"),
        ("1", "--weights w --weights-are counts --columns w", "no column left to compare"),
        ("", "--groups w", "b.csv, line 4, column 'w': it is missing"),
        ("0", "--groups w", "b.csv needs at least 2 values of --groups"),
    ],
)
def test_bad_weights_and_groups_are_named(cell, options, message, capsys):
    Path("a.csv").write_text("v,u,w\n1,2,3\n2,3,2\n3,5,1\n")
    Path("b.csv").write_text(f"v,u,w\n1,2,0\n2,3,0\n3,5,{cell}\n")
    assert main(["compare", "a.csv", "b.csv", *options.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_row_of_weight_zero_may_hold_infinity(report, rng):
    a, b = (pd.DataFrame({"v": rng.normal(shift, 1, N), "w": 1.5}) for shift in (0, 1))
    spoilt = pd.concat([a, pd.DataFrame({"v": [np.inf], "w": [0.0]})])
    clean, found = (report("a.csv b.csv --weights w", a=first, b=b) for first in (a, spoilt))
    assert found["interval"] == approx(clean["interval"])
    assert found["findings"] == clean["findings"]
    assert main(["weights", "a.csv", "b.csv", "--weights", "w", "--out", "out.csv"]) == 0
    assert pd.read_csv("out.csv").weight.iloc[-1] == 0
