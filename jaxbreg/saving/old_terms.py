"""The default model in files of formats 1 and 4, converted to today's record of terms."""

from types import SimpleNamespace

import numpy as np

from jaxbreg.saving import Record


def from_format_4(old: SimpleNamespace) -> Record:
    """Format 4 padded everything. Its axes lay in slots, of which slot 0 was the constant."""
    coordinates = old.coordinates
    counts = np.isfinite(coordinates.knots).sum(1)
    slots, first_mix = np.flatnonzero(counts), len(coordinates.columns)
    columns = slots[slots < first_mix]
    by_column = "columns", "centre", "spread", "mean"
    return {name: getattr(coordinates, name)[columns] for name in by_column} | {
        "kind": "terms",
        "whitening": coordinates.whitening[np.ix_(columns, columns)],
        "reach": float(coordinates.reach),
        "mixes": coordinates.mixes[np.ix_(slots[slots >= first_mix] - first_mix, columns)],
        "knots": [coordinates.knots[slot, : counts[slot]] for slot in slots],
        "scores": [coordinates.scores[slot, : counts[slot]] for slot in slots],
        "intercept": float(old.intercept),
        "terms": [_unpadded(term, slots, counts) for term in old.terms],
        "labels": old.labels,
        "mixings": [],
    }


def _unpadded(term: SimpleNamespace, slots: np.ndarray, knot_counts: np.ndarray) -> Record:
    basis = getattr(term, "basis", term)
    match basis.type:
        case "Monomials":
            return {
                "kind": "products",
                "system": ("clipped", "faded", "ranked")[basis.system],
                "factors": basis.factors[:, basis.scales != 0] - 1,
                "weights": (term.weights * basis.scales)[basis.scales != 0],
            }
        case "Bumps":
            return {
                "kind": "kernels",
                "axes": np.flatnonzero(basis.sharpness[slots]),
                "inverse_widths": basis.sharpness[basis.sharpness != 0],
                "centres": basis.centres[np.ix_(basis.heights != 0, basis.sharpness != 0)],
                "weights": term.weights[basis.heights != 0],
            }
        case "Boxes":
            used, real = basis.axes != 0, basis.lows[0] < np.inf
            return {
                "kind": "steps",
                "axes": np.searchsorted(slots, basis.axes[used]),
                "lows": basis.lows[np.ix_(used, real)],
                "highs": basis.highs[np.ix_(used, real)],
                "weights": term.weights[real],
            }
        case "Lookup":
            return {
                "kind": "lookup",
                "axis": int(np.searchsorted(slots, term.axis)),
                "values": term.values[term.values < np.inf],
                "effects": term.effects[term.values < np.inf],
                "otherwise": float(term.otherwise),
            }
        case "RowLookup":
            real = term.keys < np.iinfo(np.int32).max
            return {
                "kind": "row lookup",
                "multipliers": term.key.multipliers[slots],
                "keys": term.keys[real],
                "effects": term.effects[real],
            }
    real = term.trees.right[:, 0, 0]  # node 0 of a real tree led to its root
    axes, right = term.trees.axes[real, 1:], term.trees.right[real, 1:]
    is_padding = ~np.isin(axes, slots)  # all the rows on such an axis were in bin 0
    return {
        "kind": "trees",
        "bins": [term.bins[slot, : 2 * knot_counts[slot] + 1] for slot in slots],
        "axes": np.where(is_padding, 0, np.searchsorted(slots, axes)),
        "goes_right": np.where(is_padding[..., None], right[..., :1], right),
        "leaves": term.trees.values[real],
    }


def from_format_1(old: SimpleNamespace) -> Record:
    """Format 1 held knots and steps in standardised units, and coefficients in a basis a term."""
    columns = np.flatnonzero(old.scaling.spread)
    centre, spread, d = old.scaling.centre[columns], old.scaling.spread[columns], len(columns)
    of_terms = [[term.axis] if term.type == "Steps" else term.axes for term in old.terms]
    mixes = {a.direction.tobytes(): a for axes in of_terms for a in axes if a.column is None}
    every_axis = [*old.columns, *mixes.values()]
    directions = [axis.direction.tobytes() for axis in every_axis]
    origins, units = np.r_[centre, np.zeros(len(mixes))], np.r_[spread, np.ones(len(mixes))]

    def place(axis: SimpleNamespace) -> int:
        return directions.index(axis.direction.tobytes(), d) if axis.column is None else axis.column

    terms, labels = [], []
    coefficients = np.split(old.theta, np.cumsum([1, *(basis.shape[1] for basis in old.bases)]))
    for term, axes, basis, theta in zip(
        old.terms, of_terms, old.bases, coefficients[1:-1], strict=True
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
