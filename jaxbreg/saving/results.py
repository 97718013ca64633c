"""The record of a whole result: its kind, its encoding, its function, and what it reports."""

from jaxbreg.data.frames.cells import Format, Locale
from jaxbreg.data.frames.encoding import Encoding, Field
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.density.kde import KDE
from jaxbreg.estimators.density.penalised_density import PenalisedDensity
from jaxbreg.estimators.fitted import Fitted
from jaxbreg.estimators.ratios import DensityDifference, DensityRatio
from jaxbreg.estimators.weights.calibration import Tilt
from jaxbreg.estimators.weights.importance_weights import Weights
from jaxbreg.saving import Record
from jaxbreg.saving.functions import READERS, WRITERS

RESULTS: dict[str, type[Fitted]] = {
    "ratio": DensityRatio,
    "difference": DensityDifference,
    "kde": KDE,
    "penalised density": PenalisedDensity,
    "weights": Weights,
}


def write_result(fitted: Fitted) -> Record:
    kinds = {cls: kind for kind, cls in RESULTS.items()}
    if type(fitted) not in kinds or type(fitted.function) not in WRITERS:
        raise TypeError(f"This {type(fitted).__name__} cannot be saved: a file holds no code.")
    record: Record = {
        "kind": kinds[type(fitted)],
        "encoding": write_encoding(fitted.encoding),
        "repeated_values": list(fitted.ties),
        "function": WRITERS[type(fitted.function)](fitted.function),
    }
    if isinstance(fitted, DensityRatio):
        record["relative"] = float(fitted.relative)
    if isinstance(fitted, Weights):
        record |= write_weights(fitted)
    return record


def read_result(record: Record) -> Fitted:
    function = READERS[record["function"]["kind"]](record["function"])
    fields: Record = {"ties": record["repeated_values"]}
    if record["kind"] == "ratio":
        fields["relative"] = record["relative"]
    if record["kind"] == "weights":
        fields |= _read_weights(record)
    return RESULTS[record["kind"]](function, _read_encoding(record["encoding"]), **fields)


def write_weights(weights: Weights) -> Record:
    """A new row's weight is min(exp(min(log-ratio, ceiling) + tilt + offset), cap)."""
    return {
        "weights": weights.weights,
        "effective_size": float(weights.effective_size),
        "overlap": float(weights.overlap),
        "uncovered": float(weights.uncovered),
        "balance": [[name, *map(float, gaps)] for name, gaps in weights.balance.items()],
        "note": weights.note,
        "ceiling": float(weights.ceiling),
        "tilt": weights.tilt and _write_tilt(weights.tilt),
        "offset": float(weights.offset),
        "cap": float(weights.cap),
    }


def _read_weights(record: Record) -> Record:
    plain = "weights", "effective_size", "overlap", "uncovered", "note", "ceiling", "offset", "cap"
    return {name: record[name] for name in plain} | {
        "balance": {name: (before, after) for name, before, after in record["balance"]},
        "tilt": record["tilt"] and _read_tilt(record["tilt"]),
    }


def _write_tilt(tilt: Tilt) -> Record:
    """A margin is a column, or the indicator of its category unless that is NaN.

    The features are the margins, standardised and clipped to ± `bounds`, and then the `products` of
    pairs of them, each clipped to ± 2. The tilt is their sum with `coefficients`, within `limits`,
    plus `beyond_bounds` for a row with a number beyond the bounds.
    """
    return {
        "columns": tilt.columns,
        "categories": tilt.categories,
        "centre": tilt.scaling.centre,
        "spread": tilt.scaling.spread,
        "bounds": tilt.bounds,
        "products": [tilt.left, tilt.right],
        "coefficients": tilt.theta,
        "limits": tilt.limits,
        "beyond_bounds": float(tilt.if_wild),
    }


def _read_tilt(record: Record) -> Tilt:
    return Tilt(
        columns=record["columns"],
        categories=record["categories"],
        scaling=Scaling(record["centre"], record["spread"]),
        bounds=record["bounds"],
        left=record["products"][0],
        right=record["products"][1],
        theta=record["coefficients"],
        limits=record["limits"],
        if_wild=record["beyond_bounds"],
    )


def write_encoding(encoding: Encoding) -> Record:
    return {
        "columns": [_write_column(field) for field in encoding.fields],
        "left_out": encoding.left_out,
        "by_name": encoding.by_name,
    }


def _read_encoding(record: Record) -> Encoding:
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
