"""Workbooks, JSON Lines, gzip and pipes hold the same table as CSV."""

import datetime
import gzip
import io
import json
import os
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import openpyxl.chart
import pandas as pd
import pytest

from jaxbreg.config import InputError
from jaxbreg.tables.files.samples import read_together
from jaxbreg.tables.files.source import Reading

CSV = """price,town,day,paid,zip,size,wait
1.125,Köln,2024-03-14,true,02134,12,08:15:00
-0.25,Bonn,2024-02-01 10:30:00,false,90210,13-15,00:00:30
,"a, b",2023-12-31,true,00501,9,
"""
NAMES = ["price", "town", "day", "paid", "zip", "size", "wait"]
ROWS = [
    [1.125, "Köln", datetime.date(2024, 3, 14), True, "02134", 12, datetime.time(8, 15)],
    [-0.25, "Bonn", datetime.datetime(2024, 2, 1, 10, 30), False, "90210", "13-15"]
    + [datetime.timedelta(seconds=30)],
    [None, "a, b", datetime.date(2023, 12, 31), True, "00501", 9, None],
]
EXPECTED = {
    "price": [1.125, -0.25, None],
    "town": ["Köln", "Bonn", "a, b"],
    "day": ["2024-03-14", "2024-02-01T10:30:00", "2023-12-31"],
    "paid": [1, 0, 1],
    "zip": ["02134", "90210", "00501"],
    "size": [12, "13-15", 9],
    "wait": [29_700, 30, None],
}


def workbook(merged=(), **sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(file)
    return file.getvalue()


def with_sheet_edited(book, old, new):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(book)) as given, zipfile.ZipFile(file, "w") as edited:
        for name in given.namelist():
            edited.writestr(name, given.read(name).replace(old, new))
    return file.getvalue()


def json_lines(rows):
    """Without the keys of missing cells."""
    records = ({n: c for n, c in zip(NAMES, row, strict=True) if c is not None} for row in rows)
    return "\n".join(json.dumps(record, default=str) for record in records).encode()


def parquet():
    return pd.read_csv(io.StringIO(CSV), dtype=str).to_parquet()


@pytest.fixture
def cells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def cells(name, content, sheets=(), **options):
        if name == "-":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        elif content is not None:
            Path(name).write_bytes(content)
        table = read_together([Path(name)], Reading(sheets=sheets, **options))[0].table
        return {name: list(map(c.cell, range(table.rows))) for name, c in table.items()}

    return cells


FILES = {
    "a.csv": CSV.encode(),
    "a.tsv": pd.read_csv(io.StringIO(CSV), dtype=str)
    .to_csv(sep="\t", index=False)
    .encode("utf-16"),
    "a.jsonl": json_lines(ROWS),
    "windows.NDJSON": json_lines(ROWS).replace(b"\n", b"\r\n\r\n"),
    "a.parquet": parquet(),
    "a.xlsx": workbook(data=[NAMES, *ROWS]),
    "titled.xlsx": workbook(data=[["Sales, March"], [], NAMES, *ROWS, [], ["Source: a survey"]]),
    "inset.xlsx": workbook(data=[[], *([None, *row] for row in [["Sales"], [], NAMES, *ROWS])]),
    "more.xlsx": workbook(empty=[], hidden=[["a"], [1]], data=[NAMES, *ROWS]),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_table_plain_packed_or_piped(name, cells):
    plain, packed = FILES[name], gzip.compress(FILES[name])
    for path, content in (name, plain), (f"{name}.gz", packed), ("-", plain), ("-", packed):
        assert cells(path, content, categories=["zip"]) == EXPECTED


@pytest.mark.skipif(os.name == "nt", reason="it has no /dev/fd")
def test_a_named_pipe_is_read_once(cells):
    reader, writer = os.pipe()
    os.write(writer, CSV.encode())
    os.close(writer)
    assert cells(f"/dev/fd/{reader}", None, categories=["zip"]) == EXPECTED
    os.close(reader)


def test_an_array_can_be_piped(cells):
    np.save(file := io.BytesIO(), [1.5, 2])
    assert cells("-", file.getvalue()) == {"column 0": [1.5, 2]}


@pytest.mark.parametrize("decimal", [None, ","])
def test_typed_numbers_leave_no_doubt_about_their_points(decimal, cells):
    rows = [{"a": 1.234, "b": "0,5", "c": "1.234"}, {"a": 5.678, "b": "1,25", "c": "5.678"}]
    expected = {"a": [1.234, 5.678], "b": [0.5, 1.25], "c": [1234, 5678]}
    book = workbook(data=[[*"abc"], *([*row.values()] for row in rows)])
    assert cells("a.xlsx", book, decimal=decimal) == expected
    assert cells("a.jsonl", "\n".join(map(json.dumps, rows)).encode(), decimal=decimal) == expected


def test_formulas_give_their_results_and_errors_are_as_in_csv(cells):
    book = workbook(data=[["a", "b"], [1, "=1+1"], [2, "#DIV/0!"], [3, "#N/A"], [4, 5]])
    with pytest.raises(InputError, match="cell B2: its formula has no saved result"):
        cells("a.xlsx", book)
    computed = with_sheet_edited(with_sheet_edited(book, b"<v />", b"<v></v>"), b"<v><", b"<v>2<")
    assert cells("a.xlsx", computed)["b"] == [2, "#DIV/0!", None, 5]


@pytest.mark.parametrize("result", [b"", b"<v></v>", b"<v>0</v>"])
def test_a_formula_with_no_result_is_found_in_any_sheet(result, cells):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in ["a", "b"], [1, 2], [3, "=1+1"]:
        book.active.append(row)
    book.create_chartsheet("Chart", 0).add_chart(openpyxl.chart.BarChart())
    book.save(file)
    edited = with_sheet_edited(file.getvalue(), b"<v />", b"<v></v>")
    edited = with_sheet_edited(edited, b"<v></v>", result)
    with pytest.raises(InputError, match="cell B3: its formula has no saved result"):
        cells("a.xlsx", edited)
    if b"0" in result:  # A workbook that asks for no recalculation has its true results.
        assert cells("a.xlsx", with_sheet_edited(edited, b'fullCalcOnLoad="1"', b""))["b"] == [2, 0]


SEASONS = {"site": ["n", "n", "s"], "May h": [1, None, 5], "May m": [2, None, 6]}
BODY = [["n", 1, 2], [None, None, None], ["s", 5, 6]]


@pytest.mark.parametrize(
    ("rows", "merged", "expected"),
    [
        ([[*SEASONS], *BODY], "A2:A3", SEASONS),
        ([["Title"], [*SEASONS], *BODY], "A1:C1 A3:A4", SEASONS),
        ([["site", "May"], [None, "h", "m"], *BODY], "A1:A2 B1:C1 A3:A4", SEASONS),
        ([["Title"], ["site", "May"], [None, "h", "m"], *BODY], "A1:C1 B2:C2 A4:A5", SEASONS),
        (
            [[], [None, None, "a", None, "b"], [None, "k", *"hmhm"], [None, 0, 1, 2, 3, 4]],
            "C2:D2 E2:F2",
            {"k": [0], "a h": [1], "a m": [2], "b h": [3], "b m": [4]},
        ),
        (
            [["k", "v"], [None, 2023, 2024], ["x", 1, 2], ["y", 3]],
            "A1:A2 B1:C1 B4:C4",
            {"k": ["x", "y"], "v 2023": [1, 3], "v 2024": [2, 3]},
        ),
        (
            [["a", None, "b"], ["x", None, "u"], ["y", None, "v"]],
            "A1:B1 A2:B2 A3:B3",
            {"a": ["x", "y"], "b": ["u", "v"]},
        ),
        ([["a"], ["x"], [], ["y"]], "A2:A3", {"a": ["x", "x", "y"]}),
    ],
)
def test_merged_cells_read_as_the_flat_table(rows, merged, expected, cells):
    assert cells("a.xlsx", workbook(merged.split(), data=rows)) == expected


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_the_two_header_rows_of_pandas(name, cells):
    frame = pd.DataFrame([[1, 2, 3, 4], [5, 6, 7, 8]])
    frame.columns = pd.MultiIndex.from_product([["a", "b"], ["h", "m"]])
    frame.to_csv(name) if name == "a.csv" else frame.to_excel(name)
    expected = {"": [0, 1], "a h": [1, 5], "a m": [2, 6], "b h": [3, 7], "b m": [4, 8]}
    assert cells(name, None) == expected
    with pytest.raises(InputError, match="2 columns named 'h'"):
        cells("b.csv", b"a,,b,\nh,m,h,m\n1,2,3,4\n5,6,7,8\n")


def test_a_folder_of_parquet_files_is_one_table(cells):
    pd.DataFrame({"year": [2023, 2024], "v": [1, 2]}).to_parquet("data", partition_cols=["year"])
    pd.DataFrame({"v": [2.5], "new": ["x"]}).to_parquet("data/year=2024/y.parquet")
    pd.DataFrame({"v": [3], "new": pd.Categorical(["w"])}).to_parquet("data/year=2024/z.parquet")
    Path("data/_SUCCESS").touch()
    assert cells("data", None) == {
        "v": [1, 2, 2.5, 3],
        "year": [2023, 2024, 2024, 2024],
        "new": [None, None, "x", "w"],
    }
    Path("data/notes.txt").write_text("These are no Parquet.")
    with pytest.raises(InputError, match="notes.txt"):
        cells("data", None)
    for folder, message in ("empty", "has none"), ("delta/_delta_log", "deleted rows"):
        Path(folder).mkdir(parents=True)
        with pytest.raises(InputError, match=message):
            cells(Path(folder).parts[0], None)


def test_a_record_of_nulls_is_a_row(cells):
    assert cells("a.jsonl", b'{"a": 1, "b": 2}\n{"a": null}\n{}') == {
        "a": [1, None, None],
        "b": [2, None, None],
    }


def test_a_name_matches_in_every_format(cells):
    frame = pd.DataFrame({"area (m²)": [1], " two  words": [2]})
    frame.to_csv("a.csv", index=False)
    frame.to_parquet("a.parquet")
    assert cells("a.csv", None) == cells("a.parquet", None) == {"area (m²)": [1], "two words": [2]}


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
@pytest.mark.parametrize("place", [0, 29, 30])
def test_a_row_of_sums_is_refused_under_any_label(name, place, cells, rng):
    frame = pd.DataFrame({"k": [*"abc"] * 10, "v": rng.lognormal(size=30).round(2)})
    rest = frame.v.sum() if place == 0 else frame.v[:place].sum()
    frame.loc[place - 0.5] = "合計", round(rest, 2)
    frame = frame.sort_index().reset_index(drop=True)
    frame.to_csv(name, index=False) if name == "a.csv" else frame.to_parquet(name)
    with pytest.raises(InputError, match="column 'v': it is the sum of the other rows"):
        cells(name, None)
    doubling = [2**k for k in range(30)]
    assert cells("b.csv", "\n".join(map(str, ["v", *doubling])).encode()) == {"v": doubling}


def test_a_sheet_s_rows_keep_their_numbers(cells):
    book = workbook(data=[[], [], [None, "a", "b"], [None, 0, "01/02/2024"], [None, False, ""]])
    with pytest.raises(InputError, match="line 4, column 'b'"):
        cells("a.xlsx", book)
    assert cells("a.xlsx", book, dates="dmy", skip=2)["b"] == ["2024-02-01", None]


def test_the_sheet_is_the_named_one_or_by_far_the_longest(cells):
    book = workbook(March=[["a"], [1], [2]], April=[["a"], [3], [4]])
    with pytest.raises(InputError, match="'March', 'April'.*--sheet"):
        cells("a.xlsx", book)
    with pytest.raises(InputError, match="no sheet 'May'"):
        cells("a.xlsx", book, ["May"])
    both = read_together(2 * [Path("a.xlsx")], Reading(sheets=["april", "March"]))
    assert [source.table["a"].values.tolist() for source in both] == [[3, 4], [1, 2]]
    book = workbook(About=[["Made"], ["today"]], data=[["a"], *30 * [[1]]])
    notes = []
    assert cells("a.xlsx", book, note=notes.append) == {"a": 30 * [1]}
    assert "the longest sheet, 'data'" in notes[0]


def test_nested_records_are_flattened_and_lists_are_text(cells):
    records = [{"u": {"age": 3, "at": {"x": 1}}, "tags": ["é", "1"]}, {"u": None, "tags": []}]
    expected = {"u.age": [3, None], "u.at.x": [1, None], "tags": ['["é", "1"]', "[]"]}
    assert cells("a.jsonl", "\n".join(map(json.dumps, records)).encode()) == expected
    assert cells("a.parquet", pd.DataFrame(records).to_parquet()) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv.gz", gzip.compress(CSV.encode())[:-12], "damaged or cut short"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-8] + bytes(8), "damaged or cut short"),
        ("a.xlsx", FILES["a.xlsx"][:-100], "cannot be read as a workbook"),
        ("a.xlsx", CSV.encode(), "cannot be read as a workbook"),
        ("a.xlsx", with_sheet_edited(FILES["a.xlsx"], b"", b"").replace(b"1.125", b"7.125"), "sum"),
        ("a.xlsx", with_sheet_edited(FILES["a.xlsx"], b"</row>", b"<"), "cannot be read"),
        ("a.xlsx", workbook(data=[]), "no cells"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "old or encrypted"),
        ("a.jsonl", json_lines(ROWS)[:-5], "line 3: Unterminated string"),
        ("a.json", b'[{"a": 1}, {"a": 2}]', "line 1: it is not an object"),
        ("-", b'[{"a": 1, "b": 1},\n {"a": 2, "b": 1}]', "one whole object on each line"),
        ("a.jsonl", b'{"a": 1}\n{"a": 1, "a": 2}', "line 2: the key 'a' recurs"),
        ("a.jsonl", b'{"a": ' + 100_000 * b"[", "line 1"),
        ("a.jsonl", b"", "no rows"),
        ("-", b"", "standard input has no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(name, content, message, cells):
    with pytest.raises(InputError, match=message):
        cells(name, content)


def test_limits_hold_for_the_unpacked_size_without_its_memory(cells, monkeypatch):
    text = b"a,b\n" + b"1,2\n" * 5_000_000
    packed = gzip.compress(text, 1)
    book = with_sheet_edited(FILES["a.xlsx"], b"<sheetData>", b"<sheetData>" + b" " * len(text))
    cells("a.xlsx", book)
    tracemalloc.start()
    try:
        monkeypatch.setattr("jaxbreg.tables.files.source.MOST_ROWS", 10**6)
        with pytest.raises(InputError, match="5,000,001 lines"):
            cells("a.csv.gz", packed)
        monkeypatch.setattr("jaxbreg.tables.files.source.MOST_FILE_BYTES", 15_000_000)
        for name, content in ("a.csv.gz", None), ("a.xlsx", None), ("-", text), ("-", packed):
            with pytest.raises(InputError, match="is over 15 MB"):
                cells(name, content)
        assert tracemalloc.get_traced_memory()[1] < len(text) / 3
    finally:
        tracemalloc.stop()
    with pytest.raises(ValueError, match="2,001 columns"):
        cells("a.jsonl", "\n".join(f'{{"k{j}": 1}}' for j in range(9000)).encode())


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_the_row_in_which_pandas_names_its_index_is_part_of_the_header(name, cells):
    columns = pd.MultiIndex.from_product([["a"], ["h", "m"]], names=["season", "measure"])
    frame = pd.DataFrame([[1, 2], [5, 6]], pd.Index(["n", "s"], name="site"), columns)
    frame.to_csv(name) if name == "a.csv" else frame.to_excel(name)
    assert cells(name, None) == {"site": ["n", "s"], "a h": [1, 5], "a m": [2, 6]}


@pytest.mark.parametrize(("sizes", "after"), [([9, 9], 0), ([9, 1, 2, 8, 7, 9, 8], 50)])
def test_subtotals_are_refused_anywhere(sizes, after, cells, rng):
    groups = [rng.uniform(5, 9, size).round(2) for size in sizes]
    values = np.concatenate([*(np.r_[g, g.sum()] for g in groups), rng.uniform(5, 9, after)])
    with pytest.raises(InputError, match="line 11, column 'v': it is the sum"):
        cells("a.csv", pd.DataFrame({"v": values}).to_csv(index=False).encode())
    cycle = 20 * [1, 1, 1, 3] + 9 * [7]
    assert cells("b.csv", pd.DataFrame({"v": cycle}).to_csv(index=False).encode()) == {"v": cycle}


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_a_row_of_averages_is_refused_in_any_format(name, cells):
    frame = pd.DataFrame({"k": ["x", "y", "Average"], "v": [1, 2, 1.5]})
    content = frame.to_json(orient="records", lines=True).encode()
    with pytest.raises(InputError, match="3: 'Average' looks like a row of totals"):
        cells(name, frame.to_parquet() if name == "a.parquet" else content)
