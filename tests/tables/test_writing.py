"""A file's rows are written again as they were read."""

import csv
import datetime
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxbreg.config import InputError
from jaxbreg.tables.files.samples import read_together
from jaxbreg.tables.files.source import Reading
from jaxbreg.tables.files.writing import check_output, inert, write_with_column

COLUMNS = {
    "area  m² ": [1.5, None, 1e-05],
    "count": [1, 2, -3],
    "version": ["1.10", "1.1", "1.2"],
    "part": ["12E3", "1E5", "2E2"],
    "zip": ["02134", "90210", None],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rewritten(name, out):
    (source,) = read_together([Path(name)], Reading())
    write_with_column(source, "w", np.ones(len(source.rows)), Path(out))
    if out.endswith(".parquet"):
        return pq.read_table(out).drop_columns("w").to_pydict()
    with open(out, encoding="utf-8", newline="") as file:
        return {name: cells for name, *cells in [*zip(*csv.reader(file), strict=True)][:-1]}


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.jsonl", "a.parquet"])
def test_names_and_cells_are_kept(name):
    frame = pd.DataFrame(COLUMNS)
    frame.to_csv("a.csv", index=False)
    frame.to_excel("a.xlsx", index=False)
    frame.to_json("a.jsonl", orient="records", lines=True)
    frame.to_parquet("a.parquet")
    assert rewritten(name, "o.parquet") == COLUMNS
    texts = {key: ["" if c is None else str(c) for c in cells] for key, cells in COLUMNS.items()}
    assert rewritten(name, "o.csv") == texts


def test_parquet_keeps_the_type_that_a_cell_had():
    columns = {"code": ["1", "2"], "paid": [True, False], "day": 2 * [datetime.date(2024, 3, 1)]}
    pd.DataFrame(columns).to_excel("a.xlsx", index=False)
    assert rewritten("a.xlsx", "o.parquet") == columns
    Path("a.csv").write_text(f"price;big;long\n1,50;1.234;{2**60 + 1}\n2,25;5;NA\n")
    expected = {"price": [1.5, 2.25], "big": ["1.234", "5"], "long": [2**60 + 1, None]}
    assert rewritten("a.csv", "o.parquet") == expected
    nested = {"user": [{"age": 1}, {"age": 2}], "tags": [[1, 2], None]}
    pq.write_table(pa.table(nested), "a.parquet")
    assert rewritten("a.parquet", "o.parquet") == nested
    assert rewritten("a.parquet", "o.csv") == {"user.age": ["1", "2"], "tags": ["[1, 2]", ""]}


def test_only_numbers_start_with_a_bare_sign():
    for text in "=1+1", "+44 20 7946 0958", "+442079460958", "-5 kg", "@me", " -a", "-1-2":
        assert inert(text) == "'" + text
    for number in "-1.5", "+3", "-1,234.5", "-1e-05", "-5%", "-$5", "-":
        assert inert(number) == number


@pytest.mark.skipif(os.name == "nt", reason="it has no such modes")
def test_a_replaced_file_keeps_its_permissions():
    Path("a.csv").write_text("a\n1\n2\n")
    Path("o.csv").touch(0o600)
    assert rewritten("a.csv", "o.csv") == {"a": ["1", "2"]}
    assert Path("o.csv").stat().st_mode & 0o777 == 0o600


def test_no_file_is_added_to_an_input_s_folder():
    Path("data/year=1").mkdir(parents=True)
    with pytest.raises(InputError, match="add to its folder"):
        check_output(Path("data/year=1/o.parquet"), [Path("data")], [".parquet"])
