"""A check for rows that depend on their neighbours, as a subject's visits or a series do."""

import math

import numpy as np

from jaxbreg.core.thinning import random_stream
from jaxbreg.data.copies import merge_copies
from jaxbreg.data.ranks import standardised_ranks
from jaxbreg.data.rows import Data

FEWEST_ROWS, MOST_ROWS, STRETCHES = 40, 2000, 9  # The check reads a run of the middle rows.
# A sort or a trend makes rows that are this share of the sample apart as alike as neighbours.
DISTANT = 1 / 25
# Neighbours' mean squared difference must be less than that of other rows by this share of it, by
# this many standard errors, and by this share of the column's variance.
ALIKE, STANDARD_ERRORS, LEAST_VARIANCE = 0.25, 3.5, 0.05
SORTED_STEPS, MOST_KEYS = 0.9, 20  # In a sort key, this share of the steps go one way.


def dependence_note(x: Data, y: Data) -> str:
    """What to tell a user who gave no groups, if neighbouring rows are much alike; or ""."""
    if x.groups is not None:
        return ""
    pairs = {"x": (x, y), "y": (y, x)}
    if not (names := [name for name, both in pairs.items() if _has_alike_neighbours(*both)]):
        return ""
    return (
        f"Neighbouring rows of {' and of '.join(names)} are much alike. If they depend on each "
        "other, as a subject's visits or a time series do, chance differences will look real: "
        "label the subjects, or long stretches of time, with groups=."
    )


def _has_alike_neighbours(sample: Data, other: Data) -> bool:
    if sample.are_counts:
        return False
    stretch = np.zeros(len(sample.points), bool)
    stretch[max(len(stretch) - MOST_ROWS, 0) // 2 :][:MOST_ROWS] = True
    rng = random_stream()
    other = other.thinned(MOST_ROWS, rng)[1]
    points = merge_copies(sample.only(stretch), other)[0].points
    if len(points) < FEWEST_ROWS:
        return False
    z, lag = standardised_ranks(points), max(round(DISTANT * len(points)), 2)
    near = _half_squares(z[1:], z[:-1])
    # The median over stretches ignores a few jumps between sorted classes.
    excess = (np.square(z[lag:] - z[:-lag]) - np.square(z[lag:] - z[lag - 1 : -1])) / 2
    far = near + np.median([part.mean(0) for part in np.array_split(excess, STRETCHES)], 0)
    # A column that is nearly constant has few rows that count.
    errors = np.sqrt(np.square(z * z).mean(0) / len(z))
    least = np.maximum(ALIKE, np.sqrt(STANDARD_ERRORS**2 + 2 * np.log(z.shape[1])) * errors)

    def are_alike(near: np.ndarray, others: np.ndarray) -> np.ndarray:
        return others - near > np.maximum(least * others, LEAST_VARIANCE)

    if (alike := are_alike(near, far)).any() and (keys := _sort_keys(points, sample.categorical)):
        # If the sort makes them alike, the other sample's rows with the same keys are alike too.
        matches = _matches(points[:, keys], other.points[:, keys], rng)
        # The lag is the distance at which those matches lie.
        lag = min(math.ceil(1.5 * len(z) / len(other.points)), lag)
        near = _half_squares(z[lag:], z[:-lag])
        alike &= are_alike(near, _half_squares(z, standardised_ranks(other.points)[matches]))
        alike[keys] = False
    return bool(alike.any())


def _half_squares(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.square(first - second).mean(0) / 2


def _sort_keys(points: np.ndarray, categorical: tuple[bool, ...]) -> list[int]:
    """The columns that the rows are sorted by, each within the ties of those before it."""
    steps = np.sign(np.diff(points / 2, axis=0))
    keys: list[int] = []
    tied = np.ones(len(steps), bool)
    while len(keys) < MOST_KEYS:
        changes = np.abs(steps[tied]).sum(0)
        is_sorted = np.abs(steps[tied].sum(0)) >= (2 * SORTED_STEPS - 1) * changes
        runs = np.append(0, np.cumsum(~tied))
        for j in np.flatnonzero(categorical):  # Sorted categories each fill one stretch.
            is_sorted[j] = len(np.unique(runs + 1j * points[:, j])) == runs[-1] + 1 + changes[j]
        if not (is_sorted := is_sorted & (changes > 0)).any():
            break
        keys.append(int(np.where(is_sorted, changes, np.inf).argmin()))
        tied &= steps[:, keys[-1]] == 0
    return keys


def _matches(keys: np.ndarray, others: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row of keys, a row of the others that would be next to it if sorted together."""
    both = np.r_[others, keys]
    order = np.lexsort([rng.random(len(both)), *both.T[::-1]])
    is_other = order < len(others)
    before = np.maximum(is_other.cumsum() - 1, 0)
    return order[is_other][before[np.argsort(order)[len(others) :]]]
