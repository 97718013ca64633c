"""`--weights` and `--groups`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg.applications.cli import main
from jaxbreg.applications.config import InputError
from jaxbreg.applications.tables.options import Reading
from jaxbreg.applications.tables.pairing import Pair
from jaxbreg.applications.tables.parts import Parts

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


def people(rng, n=N):
    return pd.DataFrame(
        {
            "id": rng.permutation(3 * n)[:n],
            "sex": rng.choice(["f", "m"], n),
            "region": rng.choice([*"abcdefgh"], n),
            "age": rng.normal(45, 12, n).round(),
            "income": rng.lognormal(10, 1, n).round(),
            "score": rng.normal(size=n),
        }
    )


def panel(rng, **columns):
    visits = {"person": np.repeat(np.arange(N // 2), 2), "wave": np.tile([1, 2], N // 2)}
    return pd.DataFrame(visits | columns | {"w": rng.integers(1, 3000, N)})


def kind(frame, **options):
    frame.to_csv("a.csv", index=False)
    return Parts.read(2 * [Path("a.csv")], Reading(weights="w", **options)).reference.weights.kind


CHOICES = [
    "sex",
    "age",
    "sex region",
    "sex age",
    "sex region age",
    "income",
    "score",
    "income sex",
    "id sex",
    "id income score",
    "sex region age income score",
]


@pytest.mark.parametrize("columns", CHOICES)
def test_whole_survey_weights_are_not_counts(columns, rng):
    for n in 300, 5000:
        frame = people(rng, n)[columns.split()]
        for weights in rng.integers(1, 3000, n), rng.integers(1, 6, n), rng.choice([1, 500], n):
            assert kind(frame.assign(w=weights)) == "sampling"


@pytest.mark.parametrize("columns", CHOICES[:6])
def test_counted_rows_are_counts(columns, rng):
    for n in 300, 20_000:
        table = counted(people(rng, n)[columns.split()])
        assert kind(table) == "counts" or table.w.max() == 1
        assert kind(table, columns=columns.split()[:1]) == "counts" or table.w.max() == 1


def test_neither_one_missing_cell_nor_a_short_file_makes_counts_of_a_survey(rng):
    survey = people(rng).assign(w=rng.integers(1, 3000, N))
    assert kind(survey[["score", "w"]].assign(score=survey.score[1:])) == "sampling"
    survey[["region", "w"]].to_csv("long.csv", index=False)
    survey[["region", "w"]].drop_duplicates("region").to_csv("short.csv", index=False)
    parts = Parts.read([Path("short.csv"), Path("long.csv")], Reading(weights="w"))
    assert parts.reference.weights.kind == "sampling"


def test_a_panel_is_no_table_of_counts_though_its_rows_fill_a_grid(rng):
    assert kind(panel(rng, score=rng.normal(size=N))) == "sampling"
    doubtful = panel(rng, works=rng.integers(2, size=N))
    with pytest.raises(InputError, match="may be counts or survey weights. Use --weights-are"):
        kind(doubtful)
    assert kind(doubtful, groups="person") == "sampling"
    assert [kind(doubtful, weights_are=k) for k in ("counts", "sampling")] == ["counts", "sampling"]


def test_consecutive_values_with_counts_are_no_row_numbers():
    pd.DataFrame({"age": range(100), "n": 7}).to_csv("a.csv", index=False)
    assert Pair.of(Parts.read(2 * [Path("a.csv")], Reading(weights="n"))).left_out == []


def test_counts_give_the_answer_of_their_raw_rows(report, rng):
    a, b = (
        pd.DataFrame({"k": rng.binomial(6, p, N), "c": rng.choice([*"xyz"], N)}) for p in (0.5, 0.6)
    )
    raw = report("a.csv b.csv", a=a, b=b)
    both = pd.concat([counted(a).assign(side=1), counted(b).assign(side=2)])
    both["line"] = range(len(both))  # the raw rows have no such column
    for arguments in "ca.csv cb.csv", "ca.csv b.csv", "both.csv --by side --ignore w":
        found = report(f"{arguments} --weights W", ca=counted(a), cb=counted(b), both=both)
        assert [found["l1"], *found["interval"]] == approx([raw["l1"], *raw["interval"]], abs=0.03)
        assert [column["name"] for column in found["columns"]] == ["k", "c"]
        assert (found["samples"][0]["size"], found["pvalue"]) == (N, 0.01)
        assert "read 'W' as counts" in found["notes"]
        assert ("b.csv: no column 'W'" in found["notes"]) == (arguments == "ca.csv b.csv")


def test_survey_weights_undo_a_design_and_carry_into_new_weights(report, rng, capsys):
    """Both are N(0, 1) once weighted, but b drew its upper half four times as often."""
    a = pd.DataFrame({"v": rng.normal(size=N), "w": 1000})
    signs = rng.choice([-1, 1], N, p=[0.2, 0.8])
    b = pd.DataFrame({"v": signs * abs(rng.normal(size=N)), "w": np.where(signs > 0, 1000, 4000)})
    assert report("a.csv b.csv --ignore w", a=a, b=b)["interval"][0] > 0.3
    found = report("a.csv b.csv --weights w --columns v --plot p.png")
    assert found["interval"][0] == 0 < 0.1 < found["interval"][1]
    assert found["samples"][1]["size"] == approx(b.w.sum() ** 2 / (b.w**2).sum())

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
        found = report(f"{arguments} --groups subject", both=both)
        assert found["interval"] == approx(expected.distance.interval)
        assert found["pvalue"] == expected.test.pvalue
        assert "--groups" not in found["note"]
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
        ("1", "--weights w --columns w", "no column left to compare"),
        ("", "--groups w", "b.csv, line 4, column 'w': it is missing"),
        ("0", "--groups w", "b.csv needs at least 2 values of --groups"),
    ],
)
def test_bad_weights_and_groups_are_named(cell, options, message, capsys):
    Path("a.csv").write_text("v,u,w\n1,2,3\n2,3,2\n3,5,1\n")
    Path("b.csv").write_text(f"v,u,w\n1,2,0\n2,3,0\n3,5,{cell}\n")
    assert main(["compare", "a.csv", "b.csv", *options.split()]) == 2
    assert message in capsys.readouterr().err
