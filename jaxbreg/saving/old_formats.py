"""Files of formats 1 and 4, converted to today's records.

Those formats stored each object as its class's name and fields. This module and `old_terms` import
none of today's classes, so they change only when a record does.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxbreg.saving import Record, old_terms

FORMATS = 1, 4  # formats 2 and 3 were never released
RESULTS = {
    "DensityRatio": "ratio",
    "DensityDifference": "difference",
    "KDE": "kde",
    "PenalisedDensity": "penalised density",
    "Weights": "weights",
}


def converted(stored: list[object], arrays: dict[str, np.ndarray]) -> Record:
    old = _parsed(stored, arrays)
    # Format 1 called the function `fitted`, and its densities held their functions' fields.
    function = getattr(old, "function", getattr(old, "fitted", old))
    record: Record = {
        "kind": RESULTS[old.type],
        "encoding": _encoding(old.encoding),
        "repeated_values": list(getattr(old, "ties", [])),
        "function": FUNCTIONS[function.type](function),
    }
    if old.type == "DensityRatio":
        record["relative"] = old.relative
    if old.type == "Weights":
        record |= _weights(old)
    return record


def _parsed(stored: Any, arrays: dict[str, np.ndarray]) -> Any:
    """A plain value stood for itself. All else was a pair of a type's name and the content."""
    if not isinstance(stored, list):
        return stored
    name, content = stored
    if name == "array":
        return arrays[content]
    if name in ("list", "tuple"):
        return [_parsed(item, arrays) for item in content]
    fields = {key: _parsed(field, arrays) for key, field in content.items()}
    return fields if name == "dict" else SimpleNamespace(**fields, type=name)


def _scaling(old: SimpleNamespace) -> Record:
    return {"centre": old.centre, "spread": old.spread}


def _encoding(old: SimpleNamespace) -> Record:
    columns = [_column(field) for field in old.fields]
    return {"columns": columns, "left_out": old.left_out, "by_name": old.by_name}


def _column(old: SimpleNamespace) -> Record:
    written_as = None
    if form := getattr(old, "format", None):
        written_as = {
            "pattern": form.pattern,
            "decimal_mark": form.usual.decimal,
            "date_order": form.usual.order,
            "units": form.units,
            "first_year": form.first_year,
        }
    return {
        "name": old.name,
        "holds": old.kind,
        "style": getattr(old, "style", ""),
        "origin": 0,
        "float32": old.single,
        "if_missing": old.fill,
        "has_flag": old.flagged,
        "categories": list(old.codes.items()),
        "written_as": written_as,
    }


def _weights(old: SimpleNamespace) -> Record:
    plain = "weights", "effective_size", "overlap", "uncovered", "note", "ceiling", "offset", "cap"
    return {name: getattr(old, name) for name in plain} | {
        "balance": [[name, *gaps] for name, gaps in old.balance.items()],
        "tilt": old.tilt and _tilt(old.tilt),
    }


def _tilt(old: SimpleNamespace) -> Record:
    return _scaling(old.moments.scaling) | {
        "columns": old.moments.columns,
        "categories": old.moments.categories,
        "bounds": old.moments.bounds,
        "products": [old.moments.left, old.moments.right],
        "coefficients": old.theta,
        "limits": old.limits,
        "beyond_bounds": 0.0,
    }


def _named_model(old: SimpleNamespace) -> Record:
    model, frame = old.fit.model, old.fit.frame
    kernels = {}
    if model.type in ("KernelRatio", "KernelDifference"):
        kernels = {"centres": model.centres, "width": model.width}
        printed = f"{model.type}({len(model.centres)} centres)"
    elif model.type == "Scaled":
        printed = "Scaled(model=GaussianDifference())"
    else:
        printed = f"{model.type}()"
    family = {
        "ExpQuadraticRatio": "exp quadratic",
        "GaussianDifference": "normal difference",
        "Scaled": "scaled normal difference",
        "KernelDifference": "kernel difference",
        "KernelRatio": "linear kernel ratio" if getattr(model, "linear", False) else "kernel ratio",
    }[model.type]
    deviations = np.diag(frame.factor)
    spread = (
        old.scaling.spread if hasattr(old, "scaling") else np.ldexp(1.0, np.frexp(deviations)[1])
    )
    return kernels | {
        "kind": "model",
        "name": f"{old.score}; {printed}",
        "family": family,
        "parameters": old.fit.standard_theta,
        "centre": frame.centre,
        "spread": spread,
        "factor": frame.factor / spread[:, None],
        "log_volume": float(np.log(deviations).sum()),
        "relative": 0.0,
        "width_and_ridge": None,
    }


def _kernel_sum(old: SimpleNamespace, unit: float) -> Record:
    """What a ratio and a difference share, with lengths in this unit."""
    spread, centres, width = old.scaling.spread * unit, old.centres / unit, old.width / unit
    if not spread.any():  # with no column that varied, every kernel was 1 everywhere
        spread, centres, width = spread + 1, np.zeros((len(centres), len(spread))), np.inf
    return {
        "kind": "model",
        "centres": centres,
        "width": width,
        "centre": old.scaling.centre,
        "spread": spread,
        "factor": None,
        "width_and_ridge": [old.width, old.ridge],
    }


def _kernel_ratio(old: SimpleNamespace) -> Record:
    # A linear ratio's offset included the 1 that the model now adds.
    offset = np.asarray(old.index.offset - 1.0 if old.linear else old.index.offset, float)
    return _kernel_sum(old.index, 1) | {
        "name": old.name,
        "family": "linear kernel ratio" if old.linear else "kernel ratio",
        "parameters": {"offset": offset, "weights": old.index.weights},
        "log_volume": 0.0,
        "relative": old.relative,
    }


def _kernel_difference(old: SimpleNamespace) -> Record:
    # The old kernels had height 1. Today's are densities, which in this unit have that height.
    return _kernel_sum(old.index, old.index.width * (2 * np.pi) ** 0.5) | {
        "name": "least-squares density difference",
        "family": "kernel difference",
        "parameters": {"weights": old.index.weights if old.found else 0 * old.index.weights},
        "log_volume": old.log_volume if old.found else 0.0,
        "relative": 0.0,
    }


def _chain(old: SimpleNamespace) -> Record:
    scores, normals, kernels = old.scores, old.normals, old.corrections
    counts = [len(np.unique(knots)) for knots in scores.knots.T]
    return _scaling(scores.scaling) | {
        "kind": "chain",
        "links": old.links,
        "unbridged_because": old.gap,
        "knots": [scores.knots[:count, j] for j, count in enumerate(counts)],
        "slopes": [scores.slopes[: count + 1, j] for j, count in enumerate(counts)],
        "at_first_knots": scores.first,
        "normals": {"means": normals.mean, "whitenings": normals.whitening, "peaks": normals.level},
        "kernel_sums": {
            "means": kernels.frame.mean,
            "whitenings": kernels.frame.whitening,
            "centres": kernels.centres,
            "widths": kernels.width,
            "offsets": kernels.offset,
            "weights": kernels.weights,
        },
    }


def _rows(old: SimpleNamespace) -> Record:
    if old.type == "KDE":  # format 1 held the rows in the data's units
        centre, bandwidth = np.quantile(old.points, 0.5, 0, method="lower"), old.bandwidth
        with np.errstate(over="ignore"):
            rows = np.clip((old.points - centre) / bandwidth, -1e100, 1e100)
    else:
        centre, bandwidth = old.scaling.centre, old.scaling.spread
        rows = old.rows[: np.flatnonzero(old.weights)[-1] + 1]
    reflection = getattr(old, "reflection", None)
    return {
        "kind": "rows",
        "kernel": old.kernel,
        "chosen_by": old.method,
        "poles": None,
        "centre": centre,
        "bandwidth": bandwidth,
        "whitening": getattr(old, "whitening", None),
        "bounds": reflection.bounds if reflection else np.tile([-np.inf, np.inf], (len(centre), 1)),
        "rows": rows,
        "weights": old.weights[: len(rows)],
    }


def _grid(old: SimpleNamespace) -> Record:
    plain = {"nodes": old.nodes, "log_density": old.log_density, "penalty": old.penalty}
    return {"kind": "grid"} | _scaling(old.scaling) | plain


#: Each old function's converter, by the name of its class.
FUNCTIONS = {
    "AdditiveRatio": old_terms.from_format_1,
    "TermSum": old_terms.from_format_4,
    "NamedFit": _named_model,
    "NamedLogRatio": lambda old: _named_model(old.ratio),
    "KernelLogRatio": _kernel_ratio,
    "KernelDifferenceFit": _kernel_difference,
    "Telescope": _chain,
    "KDE": _rows,
    "KernelAverage": _rows,
    "PenalisedDensity": _grid,
    "GridDensity": _grid,
}
