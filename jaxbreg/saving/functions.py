"""The record of each kind of fitted function: a sum of terms, a model, a chain or a density.

The default model is an intercept plus terms, which are functions of some axes.

The axes are the d `columns` that vary, in their own units, and then `mixes` (m, d) of the
standardised columns. Each has `knots` and their normal `scores`. Cell 2i of an axis lies below knot
i, and cell 2i + 1 is that knot. The kinds of term are:

- "products": of two coordinates in one `system` of a `View`, where −1 is the constant.
- "kernels": Gaussian ones of the axes' places in a `View`, with centres in widths.
- "steps": indicators of low < value ≤ high on every axis, where equal ends make a point.
- "lookup": an effect for each of some values on an axis, and one for any other value.
- "row lookup": an effect for each of some keys. A row's key is its cells · multipliers, in int32.
- "trees": full binary trees of the cells' bins, with their nodes in order of depth.

`mixings` has, for each of the first terms, the combinations of its features that were fitted.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from jaxbreg.core.models.base import Model
from jaxbreg.core.models.kernel import KernelDifference, KernelRatio
from jaxbreg.core.models.normal import GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.density.bounds import Poles, Reflection
from jaxbreg.estimators.density.kernel_average import (
    ColumnRoles,
    KernelAverage,
    Strata,
    whole_tiles,
)
from jaxbreg.estimators.density.penalised_density import GridDensity
from jaxbreg.estimators.fitted import FittedModel, Function
from jaxbreg.estimators.learner.terms import (
    NO_KEY,
    Bumps,
    ChosenTerms,
    Linear,
    Lookup,
    Monomials,
    RowLookup,
    Term,
    TermSum,
    Tree,
    Trees,
    boxes,
    bumps,
    monomials,
    padded_keys,
)
from jaxbreg.estimators.learner.view import Coordinates, in_slots
from jaxbreg.estimators.padded import padded
from jaxbreg.estimators.telescoping import Telescope
from jaxbreg.estimators.waymarks import KNOT_SCORES, Correction, Normal, NormalScores
from jaxbreg.saving import Record

SYSTEMS = "clipped", "faded", "ranked"


def write_terms(function: TermSum) -> Record:
    coordinates = function.coordinates
    counts = np.isfinite(coordinates.knots).sum(1)
    slots, first_mix = np.flatnonzero(counts), len(coordinates.columns)
    columns = slots[slots < first_mix]
    terms = []
    for are_trees, group in itertools.groupby(function.terms, lambda t: isinstance(t, Trees)):
        if are_trees:
            terms.append(_write_trees([t for t in group if isinstance(t, Trees)], slots, counts))
        else:
            terms += [_write_term(term, slots) for term in group]
    return {
        "kind": "terms",
        "columns": coordinates.columns[columns],
        "centre": coordinates.centre[columns],
        "spread": coordinates.spread[columns],
        "mean": coordinates.mean[columns],
        "whitening": coordinates.whitening[np.ix_(columns, columns)],
        "reach": float(coordinates.reach),
        "mixes": coordinates.mixes[np.ix_(slots[slots >= first_mix] - first_mix, columns)],
        "knots": [coordinates.knots[slot, : counts[slot]] for slot in slots],
        "scores": [coordinates.scores[slot, : counts[slot]] for slot in slots],
        "intercept": float(function.intercept),
        "terms": terms,
        "labels": function.labels,
        "mixings": function.mixings,
    }


def _write_term(term: Term, slots: np.ndarray) -> Record:
    """A term without its padding. `slots` has the place of each axis among the padded ones."""
    match term:
        case Linear(Monomials(system, factors, scales), weights):
            return {
                "kind": "products",
                "system": SYSTEMS[system],
                "factors": np.asarray(factors)[:, scales != 0] - 1,
                "weights": (weights * scales)[scales != 0],
            }
        case Linear(Bumps(sharpness, centres, heights), weights):
            return {
                "kind": "kernels",
                "axes": np.flatnonzero(sharpness[slots]),
                "inverse_widths": sharpness[sharpness != 0],
                "centres": centres[np.ix_(heights != 0, sharpness != 0)],
                "weights": weights[heights != 0],
            }
        case Linear((axes, lows, highs), weights):
            in_use = np.ix_(axes != 0, lows[0] < np.inf)
            return {
                "kind": "steps",
                "axes": np.searchsorted(slots, axes[axes != 0]),
                "lows": lows[in_use],
                "highs": highs[in_use],
                "weights": weights[lows[0] < np.inf],
            }
        case Lookup(axis, values, effects, otherwise):
            return {
                "kind": "lookup",
                "axis": int(np.searchsorted(slots, axis)),
                "values": values[values < np.inf],
                "effects": effects[values < np.inf],
                "otherwise": float(otherwise),
            }
        case RowLookup(multipliers, keys, effects):
            return {
                "kind": "row lookup",
                "multipliers": multipliers[slots],
                "keys": keys[keys < NO_KEY],
                "effects": effects[keys < NO_KEY],
            }
    raise TypeError(f"A term of the type {type(term)} has no record.")


def _write_trees(group: list[Trees], slots: np.ndarray, knot_counts: np.ndarray) -> Record:
    axes, right, values = map(np.concatenate, zip(*(term.trees for term in group), strict=True))
    in_use = right[:, 0, 0]  # Node 0 leads to the root, except in a tree that is only padding.
    axes, right = axes[in_use, 1:], right[in_use, 1:]
    is_padding = ~np.isin(axes, slots)  # On such an axis, every row is in bin 0.
    return {
        "kind": "trees",
        "bins": [group[0].bins[slot, : 2 * knot_counts[slot] + 1] for slot in slots],
        "axes": np.where(is_padding, 0, np.searchsorted(slots, axes)),
        "goes_right": np.where(is_padding[..., None], right[..., :1], right),
        "leaves": values[in_use],
    }


def _read_terms(record: Record) -> TermSum:
    coordinates = Coordinates.of(**{name: record[name] for name in Coordinates._fields})
    terms = (term for stored in record["terms"] for term in _read_term(stored, coordinates))
    labels = tuple((name, tuple(columns)) for name, columns in record["labels"])
    intercept, mixings = np.asarray(record["intercept"]), tuple(record["mixings"])
    return TermSum(coordinates, intercept, tuple(terms), labels, mixings)


def _read_term(record: Record, coordinates: Coordinates) -> Iterator[Term]:
    slots, (slot_count, most_knots) = coordinates.slots, coordinates.knots.shape
    match record["kind"]:
        case "products":
            products = monomials(SYSTEMS.index(record["system"]), *record["factors"] + 1)
            weights = record["weights"] / products.scales[: len(record["weights"])]
            yield Linear(products, padded(weights, len(products.scales)))
        case "kernels":
            basis = bumps(slot_count, slots[record["axes"]], 1, record["centres"])
            basis.sharpness[slots[record["axes"]]] = record["inverse_widths"]
            yield Linear(basis, padded(record["weights"], len(basis.heights)))
        case "steps":
            bounds = np.stack([record["lows"], record["highs"]]).T
            steps = boxes(slots[record["axes"]], bounds)
            yield Linear(steps, padded(record["weights"], steps.lows.shape[1]))
        case "lookup":
            values = padded_keys(record["values"])
            effects, otherwise = padded(record["effects"], len(values)), record["otherwise"]
            yield Lookup(slots[record["axis"]], values, effects, np.asarray(otherwise))
        case "row lookup":
            multipliers, keys = np.zeros(slot_count, np.int32), padded_keys(record["keys"])
            multipliers[slots] = record["multipliers"]
            yield RowLookup(multipliers, keys, padded(record["effects"], len(keys)))
        case "trees":
            bins = in_slots(record["bins"], slots, np.zeros((slot_count, 2 * most_knots), np.int32))
            axes = np.insert(slots[record["axes"]], 0, 0, axis=1)
            right = np.insert(record["goes_right"], 0, True, axis=1)
            yield from Trees.terms(bins, Tree(axes, right, record["leaves"]))
        case unknown:
            raise ValueError(f"it has an unknown term, {unknown!r}")


def _write_model(fitted: FittedModel) -> Record:
    """The columns of nonzero `spread` are standardised to s. The model sees `factor`⁻¹ s."""
    return {
        "kind": "model",
        "name": fitted.name,
        **_write_family(fitted.model),
        "parameters": dict(sorted(fitted.theta.items())),
        "centre": fitted.scaling.centre,
        "spread": fitted.scaling.spread,
        "factor": fitted.factor,
        "log_volume": float(fitted.log_volume),
        "relative": float(fitted.relative),
        "width_and_ridge": fitted.tuning,
    }


def _read_model(record: Record) -> FittedModel:
    return FittedModel(
        name=record["name"],
        model=_read_family(record),
        theta=record["parameters"],
        scaling=Scaling(record["centre"], record["spread"]),
        factor=record["factor"],
        log_volume=record["log_volume"],
        relative=record["relative"],
        tuning=record["width_and_ridge"] and tuple(record["width_and_ridge"]),
    )


def _write_family(model: Model) -> Record:
    """Types must match exactly, because a user's subclass may compute something else."""
    if type(model) is ExpQuadraticRatio:
        return {"family": "exp quadratic"}
    if type(model) is GaussianDifference:
        return {"family": "normal difference"}
    if type(model) is Scaled and type(model.model) is GaussianDifference:
        return {"family": "scaled normal difference"}
    if type(model) is KernelDifference:
        return {"family": "kernel difference", "centres": model.centres, "width": model.width}
    if type(model) is KernelRatio:
        family = "linear kernel ratio" if model.linear else "kernel ratio"
        return {"family": family, "centres": model.centres, "width": model.width}
    if type(model) is ChosenTerms:
        return {"family": "terms", "terms": write_terms(model.function), "columns": model.columns}
    raise TypeError(f"{model} cannot be saved: a file holds no code. Save its theta instead.")


def _read_family(record: Record) -> Model:
    match record["family"]:
        case "exp quadratic":
            return ExpQuadraticRatio()
        case "normal difference":
            return GaussianDifference()
        case "scaled normal difference":
            return Scaled(GaussianDifference())
        case "kernel difference":
            return KernelDifference(record["centres"], record["width"])
        case "kernel ratio":
            return KernelRatio(record["centres"], record["width"])
        case "linear kernel ratio":
            return KernelRatio(record["centres"], record["width"], linear=True)
        case "terms":
            return ChosenTerms(_read_terms(record["terms"]), record["columns"])
    raise ValueError(f"it has an unknown model, {record['family']!r}")


def write_chain(chain: Telescope) -> Record:
    """Each standardised column is mapped linearly between its `knots`, unless it has only one.

    The log-ratio is the sum of the normals' logarithms, with alternating signs, and of the kernel
    sums, over the number of pairs of normals. If there is a `far` part, it is that part's `log`
    where the whitened distances from the first two normals both exceed their `radii`, unless both
    are below their `between_radii`.
    """
    scores, normals, kernels = chain.scores, chain.normals, chain.corrections
    counts = [len(np.unique(knots)) for knots in scores.knots.T]
    far = {"log": chain.far_log, "radii": chain.far_radii, "between_radii": chain.between_radii}
    return {
        "kind": "chain",
        "links": chain.links,
        "unbridged_because": chain.gap,
        "centre": scores.scaling.centre,
        "spread": scores.scaling.spread,
        "knots": [scores.knots[:count, j] for j, count in enumerate(counts)],
        "slopes": [scores.slopes[: count + 1, j] for j, count in enumerate(counts)],
        "at_first_knots": scores.first,
        "normals": {"means": normals.mean, "whitenings": normals.whitening, "peaks": normals.level},
        **({} if chain.far_log is None else {"far": far}),
        "kernel_sums": {
            "means": kernels.frame.mean,
            "whitenings": kernels.frame.whitening,
            "centres": kernels.centres,
            "widths": kernels.width,
            "offsets": kernels.offset,
            "weights": kernels.weights,
        },
    }


def _read_chain(record: Record) -> Telescope:
    def side_by_side(columns: list[np.ndarray], length: int) -> np.ndarray:
        """The columns in one array, each with its last value repeated up to `length`."""
        return np.stack(
            [np.pad(column, (0, length - len(column)), "edge") for column in columns], 1
        )

    scores = NormalScores(
        Scaling(record["centre"], record["spread"]),
        side_by_side(record["knots"], len(KNOT_SCORES)),
        side_by_side(record["slopes"], len(KNOT_SCORES) + 1),
        record["at_first_knots"],
    )
    normals, sums, far = record["normals"], record["kernel_sums"], record.get("far", {})
    frames = Normal(sums["means"], sums["whitenings"], np.zeros_like(sums["offsets"]))
    return Telescope(
        scores=scores,
        normals=Normal(normals["means"], normals["whitenings"], normals["peaks"]),
        corrections=Correction(
            frames, sums["centres"], sums["widths"], sums["offsets"], sums["weights"]
        ),
        far_log=far.get("log"),
        far_radii=far.get("radii"),
        between_radii=far.get("between_radii"),
        margin=0.0,
        links=record["links"],
        gap=record["unbridged_because"],
    )


def _write_rows(average: KernelAverage) -> Record:
    """The rows are mapped by the `poles`, put in bandwidths from the centre, and then whitened."""
    count = average.count
    return {
        "kind": "rows",
        "kernel": average.kernel,
        "chosen_by": average.method,
        "poles": average.poles and _write_poles(average.poles),
        "centre": average.scaling.centre,
        "bandwidth": average.scaling.spread,
        "whitening": average.whitening,
        "bounds": average.reflection.bounds,
        "rows": average.rows[:count],
        "weights": average.weights[:count],
    }


def _read_rows(record: Record) -> KernelAverage:
    scaling, bounds = Scaling(record["centre"], record["bandwidth"]), record["bounds"]
    poles = record["poles"] and _read_poles(record["poles"])
    length = whole_tiles(len(record["rows"]))
    return KernelAverage(
        scaling=scaling,
        rows=padded(record["rows"], length),
        weights=padded(record["weights"], length),
        kernel=record["kernel"],
        method=record["chosen_by"],
        whitening=record["whitening"],
        reflection=Reflection.of(bounds, poles, scaling, record["whitening"]),
        poles=poles,
    )


def _write_poles(poles: Poles) -> Record:
    return {"at": poles.bounds, "unit": poles.units, "shift": poles.shifts, "power": poles.powers}


def _read_poles(record: Record) -> Poles:
    return Poles(record["at"], record["unit"], record["shift"], record["power"])


def _write_strata(strata: Strata) -> Record:
    """A discrete column's bandwidth is the chance that its kernel draws a new value."""
    return _write_rows(strata.average) | {
        "kind": "strata",
        "is_discrete": strata.roles.discrete,
        "has_flag": strata.roles.flagged,
        "discrete_values": strata.codes,
        "observations": float(strata.size),
    }


def _read_strata(record: Record) -> Strata:
    roles = ColumnRoles(record["is_discrete"], record["has_flag"])
    return Strata(_read_rows(record), roles, record["discrete_values"], record["observations"])


def _write_grid(density: GridDensity) -> Record:
    """The log density of asinh((x − centre) / 2 spread) is linear between the nodes."""
    return {
        "kind": "grid",
        "centre": density.scaling.centre,
        "spread": density.scaling.spread,
        "nodes": density.nodes,
        "log_density": density.log_density,
        "penalty": float(density.penalty),
    }


def _read_grid(record: Record) -> GridDensity:
    scaling = Scaling(record["centre"], record["spread"])
    return GridDensity(scaling, record["nodes"], record["log_density"], record["penalty"])


WRITERS: dict[type, Callable[..., Record]] = {
    TermSum: write_terms,
    FittedModel: _write_model,
    Telescope: write_chain,
    KernelAverage: _write_rows,
    Strata: _write_strata,
    GridDensity: _write_grid,
}
READERS: dict[str, Callable[[Record], Function]] = {
    "terms": _read_terms,
    "model": _read_model,
    "chain": _read_chain,
    "rows": _read_rows,
    "strata": _read_strata,
    "grid": _read_grid,
}
