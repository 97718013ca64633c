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
import pandas as pd
import pytest

from jaxbreg.config import InputError
from jaxbreg.tables.files import opening
from jaxbreg.tables.files.reading import read_together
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


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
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
    lines = '{"u": {"age": 3, "at": {"x": 1}}, "tags": ["é", 1]}\n{"u": null, "tags": []}\n'
    assert cells("a.jsonl", lines.encode()) == {
        "u.age": [3, None],
        "u.at.x": [1, None],
        "tags": ['["é", 1]', "[]"],
    }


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
        monkeypatch.setattr(opening, "MOST_ROWS", 10**6)
        with pytest.raises(InputError, match="5,000,001 lines"):
            cells("a.csv.gz", packed)
        monkeypatch.setattr(opening, "MOST_FILE_BYTES", 15_000_000)
        for name, content in ("a.csv.gz", None), ("a.xlsx", None), ("-", text), ("-", packed):
            with pytest.raises(InputError, match="is over 15 MB"):
                cells(name, content)
        assert tracemalloc.get_traced_memory()[1] < len(text) / 3
    finally:
        tracemalloc.stop()
    with pytest.raises(ValueError, match="2,001 columns"):
        cells("a.jsonl", "\n".join(f'{{"k{j}": 1}}' for j in range(9000)).encode())
