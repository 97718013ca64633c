"""The record of an encoding, which turns a table's columns into columns of numbers."""

from jaxbreg.data.frames.cells import Format, Locale
from jaxbreg.data.frames.encoding import Encoding, Field
from jaxbreg.saving import Record


def write_encoding(encoding: Encoding) -> Record:
    return {
        "columns": [_write_column(field) for field in encoding.fields],
        "left_out": encoding.left_out,
        "by_name": encoding.by_name,
    }


def read_encoding(record: Record) -> Encoding:
    fields = [_read_column(column) for column in record["columns"]]
    return Encoding(fields, record["left_out"], record["by_name"])


def _write_column(field: Field) -> Record:
    return {
        "name": field.name,
        "holds": field.kind,
        "style": field.style,
        "origin": int(field.origin),
        "float32": bool(field.single),
        "if_missing": float(field.fill),
        "has_flag": bool(field.flagged),
        "categories": list(field.codes.items()),
        "written_as": field.format and _write_format(field.format),
    }


def _write_format(form: Format) -> Record:
    return {
        "pattern": form.pattern,
        "decimal_mark": form.usual.decimal,
        "date_order": form.usual.order,
        "units": form.units,
        "first_year": form.first_year,
    }


def _read_column(record: Record) -> Field:
    form = None
    if text := record["written_as"]:
        spelling = Locale(text["decimal_mark"], text["date_order"])
        form = Format(text["pattern"], spelling, tuple(text["units"]), text["first_year"])
    return Field(
        name=record["name"],
        kind=record["holds"],
        style=record["style"],
        origin=record["origin"],
        single=record["float32"],
        fill=record["if_missing"],
        flagged=record["has_flag"],
        codes=dict(record["categories"]),
        format=form,
    )
