"""Files as people save them."""

import re

import numpy as np
import pandas as pd
import pytest

from jaxbreg.config import InputError
from jaxbreg.tables.files.samples import read_samples, read_together
from jaxbreg.tables.files.source import Reading, name_key

CLEAN = """price,town,day,paid
1234.5,Köln,2024-03-14,true
-0.25,Bonn,2024-02-01,false
,Köln,2023-12-31,true
"""
EXPECTED = {
    "price": [1234.5, -0.25, None],
    "town": ["Köln", "Bonn", "Köln"],
    "day": ["2024-03-14", "2024-02-01", "2023-12-31"],
    "paid": [1, 0, 1],
}
GERMAN = """Price;Town;Day;Paid
1.234,5;Köln;14.03.2024;TRUE
-0,25;Bonn;01.02.2024;FALSE
NA;Köln;31.12.2023;TRUE
"""
AMERICAN = (
    'price,town,day,paid\n"$1,234.50",Köln,3/14/2024,yes\n($0.25),Bonn,2/1/2024,no\n'
    'n/a,Köln,"Dec 31, 2023",yes\n'
)


@pytest.fixture
def cells(tmp_path):
    def cells(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        table = read_together([path], Reading(**options))[0].table
        return {name_key(name): list(map(c.cell, range(table.rows))) for name, c in table.items()}

    return cells


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN, GERMAN, AMERICAN),
        *(GERMAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        ("\ufeff" + GERMAN).encode("utf-16-be"),
        *(CLEAN.replace(",", mark) for mark in ("\t", "|", ", ", ";")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", ",\n", "\n\n", "\n,,,\n", "\n  \n")),
        *(title + GERMAN for title in ("Sales, March\n\n", "Sales;;;\n;;;\n", "sep=;\n")),
    ],
)
def test_each_spelling_gives_the_same_table(content, cells):
    assert cells(content) == EXPECTED


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a\n1,5\n2,25\n", {}, [1.5, 2.25]),
        ('a\n1\n""\n3\n', {}, [1, None, 3]),
        ("a,b\n1.234,x\n5.678,y\n", {}, [1.234, 5.678]),
        ("a;b\n1.234;0,5\n5.678;1\n", {}, [1234, 5678]),
        ("a;b\n1,234;x\n5,678;y\n", {"decimal": ","}, [1.234, 5.678]),
        ("a;b\n1 234,5 €;x\n−2 €;y\n", {}, [1234.5, -2]),
        ("a\n\u20133.5\n\u2013\n2\n", {}, [-3.5, None, 2]),
        ("a\n'-ve\n+ve\n'=x\n'tis\n", {}, ["-ve", "+ve", "=x", "'tis"]),
        ("1,5\n2,25\n", {"decimal": ","}, [1.5, 2.25]),
        ("Report\na\n1\n2\n", {}, [1, 2]),
        ("Sales report, March\n\na,b\n1,x\n2,y\n", {}, [1, 2]),
        ("Exported,today\n\na,b\n" + 20 * "u,v\n", {}, 20 * ["u"]),
        ("a,b\n\nu,v\n" + 20 * "u,v\n", {}, 21 * ["u"]),
        ("a,# of items\n1,2\n3,4\n", {}, [1, 3]),
        ("a,b\n1,2\n3,4\n", {}, [1, 3]),
        ("a,b\nMar-24,x\nJan-25,y\n03/2024,z\n", {}, ["2024-03-01", "2025-01-01", "2024-03-01"]),
        ("a,b\n24-03-01,x\n24-03-15,y\n", {"dates": "ymd"}, ["2024-03-01", "2024-03-15"]),
        ("a,b\n2024-03-01 10:00 UTC+2,x\n", {}, ["2024-03-01T08:00:00"]),
        ("a,b\n2024-03-01 10:00 GMT -2,x\n", {}, ["2024-03-01T12:00:00"]),
        ('a\tb\n"Heat" review\t1\nplain\t2\n', {}, ['"Heat" review', "plain"]),
        ('a\tb\n"x\ty"\t1\nplain\t2\n', {}, ["x\ty", "plain"]),
        ("a,b\n2024_01,x\n2024_02,y\n", {}, ["2024_01", "2024_02"]),
        ("a,b\nMen,1\nTotal,2\nMen,3\nTotal,4\n", {}, 2 * ["Men", "Total"]),
        ("a,b\n1,1\n2,2\n3,3\n", {}, [1, 2, 3]),
        ("a,b\n1,x\n2,y\n6,z\n3,w\n", {}, [1, 2, 6, 3]),
        ("a,b\n1,2\n2,3\n3,4\n2,3\n", {}, [1, 2, 3, 2]),
        ("a,b\n08:15,x\n1 days 00:00:01,y\n", {}, [29_700, 86_401]),
        (
            "a,b\n1.2.10,x\n+49 30 349110,y\n192.168.100.200,z\n",
            {},
            ["1.2.10", "+49 30 349110", "192.168.100.200"],
        ),
        ("a,b\n5%,x\n12.5%,y\n", {}, [0.05, 0.125]),
        ("a,b\n01/02/2024,x\n03/04/24,y\n", {"dates": "dmy"}, ["2024-02-01", "2024-04-03"]),
        (
            "a,b\n2024-01-02T10:00:00+01:00,x\n2 Jan 2024 11:00,y\n",
            {},
            ["2024-01-02T09:00:00", "2024-01-02T11:00:00"],
        ),
        ("a,b\n1,x\n-999,y\n2,z\n", {"missing": ["-999"]}, [1, None, 2]),
        ("a,b\n01,x\n1,y\n", {"categories": ["A"]}, ["01", "1"]),
        ('a\n1,5\n2\n""\n""\n', {}, [1.5, 2, None, None]),
        ("a\ninf\n1\n2\n", {}, [np.inf, 1, 2]),
        ("1,5;2,5\n2,25;3,5\n", {}, [1.5, 2.25]),
        ("Net, EUR;Mass, kg\n1,5;2,5\n2,25;3,5\n", {}, [1.5, 2.25]),
        ("Sales, March\na;b\n" + 9 * "1,5;x, y, z\n", {}, 9 * [1.5]),
        ("Sales, March 2024\na,b\n1,x\n2,y\n", {}, [1, 2]),
        ("# made by\n# one, two\na,b\n1,2\n3,4\n", {}, [1, 3]),
        ("a,b\n1,x|y|z\n2,x|y|z\n", {}, [1, 2]),
        ('a,b\n1,"x; y\nx; y\nx; y"\n2,"x; y\nx; y"\n', {}, [1, 2]),
        ("a,b\n24/03/15,x\n24/04/01,y\n", {"dates": "ymd"}, ["2024-03-15", "2024-04-01"]),
        ("a,b\n31/12/99,x\n01/01/00,y\n", {}, ["1999-12-31", "2000-01-01"]),
        *(("a\n" + f"{word}\nb\n", {}, [word, "b"]) for word in ("✓", "≥ 5", "€", "東京")),
        ("a,b\n1st,x\n2nd,y\n3rd,z\n", {}, ["1st", "2nd", "3rd"]),
        ("a,b\nМосква,x\nТверь,y\n".encode("cp1251"), {"encoding": "cp1251"}, ["Москва", "Тверь"]),
        ("a,b\nМосква,x\nТверь,y\n", {"encoding": "cp1251"}, ["Москва", "Тверь"]),
        ("a\n“ü”\n€\n".encode("cp1252"), {}, ["“ü”", "€"]),
        (b"a\nx\x81\nx\x8d\n", {}, ["x\x81", "x\x8d"]),
    ],
)
def test_values(content, options, expected, cells):
    assert next(iter(cells(content, **options).values())) == expected


@pytest.mark.parametrize(
    "rows",
    [
        [f"{1700000000 + i},{1700000002 + i},{i * 37 % 9999}" for i in range(1000)],
        ["150,10,61.2", "200,10,66.3", "150,20,70.1", "200,20,79.4", "175,15,72.8"],
        ["-1,-1,61.2", "1,-1,66.3", "-1,1,70.1", "1,1,79.4", "0,0,72.8"],
        ["4.8,5.3,x", "5.1,4.6,y", "5.4,4.8,x", "4.6,5.0,y", "5.0,4.9,x"],
        ["AML,40,12.5", "CLL,71,8.1", "AML,60,30.2", "ALL,55,20.5"],
        ["ALL,150.2,US", "AIG,70.1,US", "CB,250.3,CH", "MET,72.9,US"],
        ["Few,10,3", "Some,25,9", "Most,40,4", "All,18,5"],
        ["x,1.5,3", "y,2.5,9", "x,4.5,4", "All,2.2,5.5"],
        ["w,1,u", "x,1,v", "y,1,u", "z,3,v"],
    ],
)
def test_rows_that_only_resemble_totals_are_read(rows, cells):
    assert len(cells("\n".join(["a,b,c", *rows]))["a"]) == len(rows)


@pytest.mark.parametrize("aggfunc", ["mean", "sum", "count", "max", "median"])
@pytest.mark.parametrize(
    ("index", "columns"), [("a", None), ("year", None), ("a", "b"), (["a", "b"], None)]
)
def test_the_margins_of_pandas_are_refused(index, columns, aggfunc, cells, rng):
    labels = {"a": list("xyz"), "b": list("uv"), "year": [2021, 2022, 2023]}
    frame = pd.DataFrame({name: rng.choice(values, 60) for name, values in labels.items()})
    frame["v"] = rng.normal(50, 9, 60)
    with pytest.raises(InputError, match="Remove"):
        cells(frame.pivot_table("v", index, columns, aggfunc, margins=True).to_csv())


def test_a_file_of_numbers_needs_no_header(cells):
    assert cells("1.5,2\n3,4\n") == {"column 0": [1.5, 3], "column 1": [2, 4]}
    assert cells("1.5,\n3,4\n") == {"column 0": [1.5, 3], "column 1": [None, 4]}
    assert cells("2022,2023\n3.5,4\n") == {"2022": [3.5], "2023": [4]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1,234;x\n5,678;y\n", "line 2, column 'a': '1,234' .* --decimal"),
        ("a;b\n1.234;x\n5.678;y\n", "line 2, column 'a': '1.234' .* --decimal"),
        ("a;b\n1.234 ;x\n5.678 ;y\n", "line 2, column 'a': .* --decimal"),
        ("a;b\n1.5;x\n2,5;y\n", "line 3, column 'a': '2,5'"),
        ("a,b\n01/02/2024,x\n03/04/2024,y\n", "day or the month first. Use --dates"),
        ("a,b\n13/02/2024,x\n03/14/2024,y\n", "line 2"),
        ("a,b\n1,2\n3,4\n1,5,6\n7,8\n", "line 4: it has 3 cells"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4: 'Total' looks like a row of totals"),
        ("a,b\nx,1\ny,2\nGrand total,3\nRows,2\n", "line 4: 'Grand total' looks like"),
        ("a,b\nx,1\ny,2\nAverage,1.5\n", "line 4: 'Average' looks like"),
        ("a,b,All\nx,1,2.5\ny,2,3\nAll,1.2,2.9\n", "line 4: 'All' looks like"),
        (",a,b\n0,x,1\n1,y,2\n2,All,1.2\n", "line 4: 'All' looks like"),
        ("a,b\nx,1\ny,2\nz,9\n,12\n", "line 5: its numbers are the sums"),
        ("a\n12\n30\n25\n67\n", "line 5: its numbers are the sums"),
        ("a,b\n7,0.6\n1,0.1\n2,0.2\n4,0.3\n", "line 2: its numbers are the sums"),
        (
            "a,b,c\nx,1,10\ny,2,30\nz,4,35\n,2.33,25\n",
            "line 5: its numbers are the sums or the means",
        ),
        ("a,b\nx,1\ny,2\nz,4\n,7\n,2.33\n", "line 5: its numbers are the sums"),
        ("a,b\nx,1\nSubtotal,1\ny,2\nSubtotal,2\n", "'Subtotal' looks like"),
        ('a,b\n1,x\n2,"y\n3,z\n', "line 3: a quotation mark"),
        ("1,5\n2,25\n3,75\n", "one number or two"),
        ("x y\n1 200\n2 300\n", "spaces between columns"),
        ("a,b\n24/03/15,x\n24/04/01,y\n23/12/28,z\n", "day, month or year. Use --dates"),
        ("a,b\n13/02/1890,x\n13/02/2020,y\n13/02/10,z\n", "line 4.* either century"),
        ("a\n" + "1\n\n" * 9, "every other line is blank"),
        ("genres\n" + "a|b\nc|d\n" * 9, "line 2: it may be the header, or data"),
        ("tags\nred;big\nblue;small\nred;flat\n", "line 2: it may be the header, or data"),
        ("a,b\n1,x\0\n2,y\n", "line 2: it holds a NUL"),
        (CLEAN.encode("utf-16-le"), "line 1: it holds a NUL.* save it as UTF-8"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "it holds a NUL"),
        ("", "no rows"),
        ("a,b\n24-03-01,x\n24-03-15,y\n", "day, month or year"),
        ("a,b\n2024-03-01 10:00 EST,x\n", "zone with no offset"),
        ("a,a\n1,2\n", "2 columns named 'a'"),
        ("a,b\n", "no rows"),
        (b"PK\x03\x04", "workbook"),
        (b"PAR1 cut short", "cannot be read"),
    ],
)
def test_doubt_and_damage_are_named(content, message, cells):
    with pytest.raises(InputError, match=message):
        cells(content)


@pytest.mark.parametrize(
    ("content", "expected", "remark"),
    [
        ("a,b\n12,x\n13-15,y\nother,z\n9,z\n", [12, "13-15", "other", 9], "line 3.* '13-15'"),
        ("a,b\n120,x\n120B,y\n121,z\n", [120, "120B", 121], "words.* '120B'"),
        ("a,b\n5%,x\n7,y\n6%,z\n", [0.05, "7", 0.06], "words.* '7'"),
        ("a,b\nunknown,x\n1,y\n2,z\n", ["unknown", 1, 2], "words.* 'unknown'"),
        ("a,b,c\nlost,refused,x\n1,3,x\n2,4,y\n", ["lost", 1, 2], "words.* 'lost'"),
        ("a,b\n5,x\n10²,y\n12.5¹,y\n7,x\n", [5, "10^2", "12.5^1", 7], "words"),
        ("a\nkg\n1\n2\n<1\n4\n5\n", [1, 2, "<1", 4, 5], "line 2: left out a row of units"),
        ("a\n(D)\n1\n2\n(D)\n4\n5\n", ["(D)", 1, 2, "(D)", 4, 5], "words"),
        ("a,b\n<1,<2\n" + "3,4\n" * 4 + "<5,<6\n", ["<1", 3, 3, 3, 3, "<5"], "words"),
        ("a\n1\n\n  \n2\n", [1, None, None, 2], "2 blank lines as missing"),
        ("a\n1\n2\n\n\n", [1, 2], "2 blank lines at the end"),
        ("a\nkg\n1\n2\n", [1, 2], "line 2: left out a row of units"),
        ("a,b\nknots,-\n1,x\n2,y\n", [1, 2], "row of units"),
        ("a,b\nfathoms,stone\n1,3\n2,4\n", [1, 2], "row of units"),
        ("a,b,c\nµg/m³,1,°C\n1,3,5\n2,4,6\n", [1, 2], "row of units"),
        ("Title\n\na;b\n[m];text\n1,5;x\n2;y\n", [1.5, 2], "line 4: left out a row of units"),
        ("a,b\n1,x\na,b\n2,y\n", [1, 2], "1 repeats of the header"),
        ("a,b\n1,x\n2,y\n\nSource: a survey\n", [1, 2], "footnotes from line 5"),
    ],
)
def test_what_is_no_plain_value_gets_a_note(content, expected, remark, cells):
    notes = []
    assert cells(content, note=notes.append)["a"] == expected
    assert re.search(remark, " ".join(notes))


@pytest.mark.parametrize(
    ("cell", "order"),
    [("13/02/2024", "mdy"), ("02/13/24", "dmy"), ("01/02/2024", "ymd"), ("13.02.24", "mdy")],
)
def test_a_date_that_contradicts_the_given_order_is_refused(cell, order, cells):
    with pytest.raises(InputError, match=f"line 2.* not a date in the order {order}"):
        cells(f"a,b\n{cell},x\n{cell},y\n", dates=order)


@pytest.mark.parametrize("century", [18, 19, 20])
def test_the_other_table_shows_the_century_and_the_order(century, tmp_path):
    paths = [tmp_path / "short.csv", tmp_path / "full.csv"]
    paths[0].write_text("a\n01/02/25\n03/04/70\n")
    paths[1].write_text(f"a\n13/02/{century}30\n01/02/{century}60\n")
    column = read_together(paths, Reading())[0].table["a"]
    assert [column.cell(0), column.cell(1)] == [f"{century}25-02-01", f"{century}70-04-03"]


def test_names_that_differ_only_in_case_are_two_columns(tmp_path):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    paths[0].write_text("t,T\n1,2\n")
    paths[1].write_text("T,t\n2,1\n")
    for source in read_together(paths, Reading()):
        assert {name: column.cell(0) for name, column in source.table.items()} == {"t": 1, "T": 2}


def test_a_header_of_40_000_characters(cells):
    names = [f"embedding dimension {j}" for j in range(1800)]
    assert cells("\n".join([",".join(names), ",".join(1800 * ["1.5"])])) == {
        n: [1.5] for n in names
    }


def test_limits_are_stated(cells, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="limits are .* 2,000 columns"):
        cells("\n".join(3 * [",".join(f"c{j}" for j in range(2001))]))
    monkeypatch.setattr("jaxbreg.tables.files.source.MOST_FILE_BYTES", 10)
    with pytest.raises(InputError, match="limit for text"):
        cells(CLEAN)
    np.save(tmp_path / "objects.npy", np.array([{}, {}]))
    with pytest.raises(InputError, match="cannot be read"):
        read_together([tmp_path / "objects.npy"], Reading())


def test_chosen_categories_are_the_same_in_each_format(tmp_path):
    frame = pd.DataFrame({"code": [1.0, 2.0], "paid": [True, False], "dose": [0.1 * 3, 0.5]})
    frame["wait"] = pd.to_timedelta([5, 30], "h")
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.astype({"code": int, "dose": "float32"}).to_parquet(tmp_path / "b.parquet")
    frame.astype({"code": int}).to_csv(tmp_path / "b.csv", index=False)
    for other in "b.parquet", "b.csv":
        parts = read_samples([tmp_path / "a.csv", tmp_path / other], Reading(categories=[*frame]))
        first, second = ({n: c.levels for n, c in part.table.items()} for part in parts)
        assert first == second
        assert [len(levels) for levels in first.values()] == [2, 2, 2, 2]
