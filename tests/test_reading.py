"""Files as people save them."""

import numpy as np
import pytest

from jaxbreg.applications.config import InputError
from jaxbreg.applications.tables import splitting
from jaxbreg.applications.tables.options import Reading, key
from jaxbreg.applications.tables.reading import read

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
        table = read(path, Reading(**options)).table
        return {key(name): list(map(c.cell, range(table.rows))) for name, c in table.items()}

    return cells


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN, GERMAN, AMERICAN),
        *(GERMAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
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
        ("a,b\n1st,x\n2nd,y\n3rd,z\n", {}, ["1st", "2nd", "3rd"]),
        ("a,b\nМосква,x\nТверь,y\n".encode("cp1251"), {"encoding": "cp1251"}, ["Москва", "Тверь"]),
    ],
)
def test_values(content, options, expected, cells):
    assert next(iter(cells(content, **options).values())) == expected


def test_a_file_of_numbers_needs_no_header(cells):
    assert cells("1.5,2\n3,4\n") == {"column 0": [1.5, 3], "column 1": [2, 4]}
    assert cells("1.5,\n3,4\n") == {"column 0": [1.5, 3], "column 1": [None, 4]}
    assert cells("2022,2023\n3.5,4\n") == {"2022": [3.5], "2023": [4]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1,234;x\n5,678;y\n", "line 2, column 'a': '1,234' .* --decimal"),
        ("a;b\n1.234;x\n5.678;y\n", "line 2, column 'a': '1.234' .* --decimal"),
        ("a;b\n1.5;x\n2,5;y\n", "line 3, column 'a': '2,5'"),
        ("a,b\n1,x\n2,y\nlots,z\n", "line 4, column 'a': 'lots' is not a number.*--missing"),
        ("a,b\n01/02/2024,x\n03/04/2024,y\n", "day or the month first. Use --dates"),
        ("a,b\n13/02/2024,x\n03/14/2024,y\n", "line 2"),
        ("a,b\n1,2\n3,4\n1,5,6\n7,8\n", "line 4: it has 3 cells"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4: 'Total' looks like a row of totals"),
        ('a,b\n1,x\n2,"y\n3,z\n', "line 3: a quotation mark"),
        ("1,5\n2,25\n3,75\n", "one number or two"),
        ("x y\n1 200\n2 300\n", "spaces between columns"),
        ("a,b\n900,x\n1.2k,y\n850,z\n", "line 3, column 'a': '1.2k'"),
        ("a,b\n5%,x\n7,y\n6%,z\n", "line 3, column 'a': '7'"),
        ("a,b\n24-03-01,x\n24-03-15,y\n", "day, month or year"),
        ("a,b\n2024-03-01 10:00 EST,x\n", "zone with no offset"),
        ("a,A\n1,2\n", "2 columns named 'a'"),
        ("a,b\n", "no rows"),
        (b"PK\x03\x04", "workbook"),
        (b"PAR1 cut short", "cannot be read"),
    ],
)
def test_doubt_and_damage_are_named(content, message, cells):
    with pytest.raises(InputError, match=message):
        cells(content)


def test_limits_are_stated(cells, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="limits are .* 2,000 columns"):
        cells("\n".join(3 * [",".join(f"c{j}" for j in range(2001))]))
    monkeypatch.setattr(splitting, "MOST_TEXT_BYTES", 10)
    with pytest.raises(InputError, match="limit for text"):
        cells(CLEAN)
    np.save(tmp_path / "objects.npy", np.array([{}, {}]))
    with pytest.raises(InputError, match="cannot be read"):
        read(tmp_path / "objects.npy", Reading())
