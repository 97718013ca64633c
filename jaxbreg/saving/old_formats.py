"""Files of formats 1 and 4, converted to today's records.

Those formats stored each object as its class's name and fields. Where today's class still has those
fields, its writer makes the record. The stored files in the tests show when one no longer does.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxbreg.estimators.learner.terms import (
    Boxes,
    Bumps,
    Linear,
    Lookup,
    Monomials,
    RowLookup,
    TermSum,
    Tree,
    Trees,
)
from jaxbreg.estimators.learner.view import Coordinates
from jaxbreg.estimators.weights.calibration import Tilt
from jaxbreg.saving import Record
from jaxbreg.saving.functions import write_chain, write_terms
from jaxbreg.saving.results import write_encoding, write_weights

FORMATS = 1, 4  # Formats 2 and 3 were never released.
TERM_PARTS = {
    kind.__name__: kind
    for kind in (Coordinates, Linear, Monomials, Bumps, Boxes, Lookup, Trees, Tree)
}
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


def _fields(old: SimpleNamespace) -> dict[str, Any]:
    return {name: value for name, value in vars(old).items() if name != "type"}


def _encoding(old: Any) -> Record:
    added_later = {"style": "", "format": None, "origin": 0}
    old.fields = [SimpleNamespace(**added_later | vars(field)) for field in old.fields]
    return write_encoding(old)


def _weights(old: Any) -> Record:
    if tilt := old.tilt:
        old.tilt = Tilt(**_fields(tilt.moments), theta=tilt.theta, limits=tilt.limits, if_wild=0.0)
    return write_weights(old)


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
    """The fields that a kernel ratio and difference share, with lengths divided by `unit`."""
    spread, centres, width = old.scaling.spread * unit, old.centres / unit, old.width / unit
    if not spread.any():  # If no column varied, every kernel was 1 everywhere.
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
    # The old kernels had height 1. In this unit, so do today's, which are densities.
    return _kernel_sum(old.index, old.index.width * (2 * np.pi) ** 0.5) | {
        "name": "least-squares density difference",
        "family": "kernel difference",
        "parameters": {"weights": old.index.weights if old.found else 0 * old.index.weights},
        "log_volume": old.log_volume if old.found else 0.0,
        "relative": 0.0,
    }


def _rows(old: SimpleNamespace) -> Record:
    if old.type == "KDE":  # Format 1 held the rows in the data's units.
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
    return {
        "kind": "grid",
        "centre": old.scaling.centre,
        "spread": old.scaling.spread,
        "nodes": old.nodes,
        "log_density": old.log_density,
        "penalty": old.penalty,
    }


def _chain(old: Any) -> Record:
    old.far_log = old.far_radii = old.between_radii = None
    return write_chain(old)


def _term_sum(old: SimpleNamespace) -> Record:
    fields = _term_part(old.coordinates), old.intercept, tuple(map(_term_part, old.terms))
    return write_terms(TermSum(*fields, old.labels))


def _term_part(old: Any) -> Any:
    if not isinstance(old, SimpleNamespace):
        return old
    if old.type == "RowLookup":
        return RowLookup(old.key.multipliers, old.keys, old.effects)
    return TERM_PARTS[old.type](**{name: _term_part(part) for name, part in _fields(old).items()})


def _additive_ratio(old: SimpleNamespace) -> Record:
    """Format 1 held standardised knots and steps, and each term's θ in its own basis."""
    columns = np.flatnonzero(old.scaling.spread)
    centre, spread, d = old.scaling.centre[columns], old.scaling.spread[columns], len(columns)
    axes_of_terms = [[term.axis] if term.type == "Steps" else term.axes for term in old.terms]
    mixes = {a.direction.tobytes(): a for axes in axes_of_terms for a in axes if a.column is None}
    every_axis = [*old.columns, *mixes.values()]
    directions = [axis.direction.tobytes() for axis in every_axis]
    origins, units = np.r_[centre, np.zeros(len(mixes))], np.r_[spread, np.ones(len(mixes))]

    def place(axis: SimpleNamespace) -> int:
        return directions.index(axis.direction.tobytes(), d) if axis.column is None else axis.column

    terms, labels = [], []
    coefficients = np.split(old.theta, np.cumsum([1, *(basis.shape[1] for basis in old.bases)]))
    for term, axes, basis, theta in zip(
        old.terms, axes_of_terms, old.bases, coefficients[1:-1], strict=True
    ):
        places, weights = np.array([*map(place, axes)], int), basis @ theta
        if term.type == "Polynomial":
            factors = np.array([term.left, term.right]) - 1
            places = np.unique(factors[factors >= 0])
            weights = np.where(factors[0] == factors[1], weights / 2, weights)
            record = {"kind": "products", "system": term.coordinates, "factors": factors}
            name = "quadratic in" if any(term.left) else "linear in"
            if term.coordinates == "ranked":
                name += " the ranks of"
        elif term.type == "Bumps":
            inverse_widths = np.full(len(places), 1 / term.width)
            record = {"kind": "kernels", "axes": places, "inverse_widths": inverse_widths}
            record["centres"] = term.centres / term.width
            name = f"kernels of width {term.width:.2g} in"
        else:
            lows, highs = _step_bounds(term, origins[places[0]], units[places[0]])
            record = {"kind": "steps", "axes": places, "lows": lows[None], "highs": highs[None]}
            name = "steps in" if len(lows) > 1 else "a step in"
        terms.append(record | {"weights": weights})
        labels.append([name, [int(columns[i]) if i < d else -1 for i in places]])
    return {
        "kind": "terms",
        "columns": columns,
        "centre": centre,
        "spread": spread,
        "mean": old.bulk.mean,
        "whitening": (old.bulk.axes / old.bulk.deviations) @ old.bulk.axes.T,
        "reach": 3.5 + d**0.5,
        "mixes": np.reshape([axis.direction for axis in mixes.values()], (len(mixes), d)),
        "knots": [origins[i] + units[i] * axis.knots for i, axis in enumerate(every_axis)],
        "scores": [axis.scores for axis in every_axis],
        "intercept": float(old.theta[0]),
        "terms": terms,
        "labels": labels,
        "mixings": [],
    }


def _step_bounds(term: SimpleNamespace, origin: float, unit: float) -> np.ndarray:
    """The lows and the highs (2, k) in the axis's own units."""
    bounds = origin + unit * np.c_[term.lows, term.highs]
    # A point mass must allow for the rounding of both changes of units.
    is_point = np.nextafter(term.lows, np.inf) == term.highs
    sizes = np.abs(bounds[is_point]) + abs(origin)
    bounds[is_point] += [-1, 1] * (
        1e-9 * (sizes + 1) if term.axis.column is None else 1e-15 * sizes
    )
    return bounds.T


#: Each old function's converter, by the name of its class.
FUNCTIONS = {
    "AdditiveRatio": _additive_ratio,
    "TermSum": _term_sum,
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
