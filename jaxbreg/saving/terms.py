"""The record of the default model: an intercept plus terms, which are functions of some axes.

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
from collections.abc import Iterator

import numpy as np

from jaxbreg.estimators.learner import candidates
from jaxbreg.estimators.learner.terms import (
    NO_KEY,
    Bumps,
    Linear,
    Lookup,
    Monomials,
    RowLookup,
    Term,
    TermSum,
    Tree,
    Trees,
    padded_keys,
)
from jaxbreg.estimators.learner.view import Coordinates, in_slots
from jaxbreg.estimators.padded import padded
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


def read_terms(record: Record) -> TermSum:
    coordinates = Coordinates.of(**{name: record[name] for name in Coordinates._fields})
    terms = (term for stored in record["terms"] for term in _read_term(stored, coordinates))
    labels = tuple((name, tuple(columns)) for name, columns in record["labels"])
    intercept, mixings = np.asarray(record["intercept"]), tuple(record["mixings"])
    return TermSum(coordinates, intercept, tuple(terms), labels, mixings)


def _read_term(record: Record, coordinates: Coordinates) -> Iterator[Term]:
    slots, (slot_count, most_knots) = coordinates.slots, coordinates.knots.shape
    match record["kind"]:
        case "products":
            products = candidates.monomials(SYSTEMS.index(record["system"]), *record["factors"] + 1)
            weights = record["weights"] / products.scales[: len(record["weights"])]
            yield Linear(products, padded(weights, len(products.scales)))
        case "kernels":
            bumps = candidates.bumps(slot_count, slots[record["axes"]], 1, record["centres"])
            bumps.sharpness[slots[record["axes"]]] = record["inverse_widths"]
            yield Linear(bumps, padded(record["weights"], len(bumps.heights)))
        case "steps":
            bounds = np.stack([record["lows"], record["highs"]]).T
            boxes = candidates.boxes(slots[record["axes"]], bounds)
            yield Linear(boxes, padded(record["weights"], boxes.lows.shape[1]))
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
