"""Changes of any kind between rows that are nearly independent, from features of their ranks."""

from functools import cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from jaxbreg.data.ranks import Ranking, normal_quantiles
from jaxbreg.tables.changes.cleaning import filled
from jaxbreg.tables.changes.memory import SPANS, drift_cost, past_means
from jaxbreg.tables.changes.search import best_splits, eliminate, search_cost

WAVES = {2: 6, 20: 4}  # cosines of each column's ranks, for up to this many columns
PAIRED_COLUMNS, PAIRED_WAVE_COLUMNS, PRINCIPAL_AXES = 20, 4, 8
RIDGE = 0.03
MARGIN = 1.0  # nats, for trying several families of features
INTERVALS_AT_ONCE = 1024
TILTS = 2 ** np.linspace(-1.5, 2, 6)  # times the normal approximation's best
NEAR = 25  # rows by which the values may move a change


def shift_changes(
    columns: np.ndarray, ends: np.ndarray, shortest: int, threshold: float
) -> np.ndarray:
    """The ends of the segments in a stretch of columns (d, n), from those known so far.

    A new change must beat a drift between its neighbours. After that it is only tested against a
    shuffle, since a dropped neighbour would look like a drift and take all the others with it.
    """
    searched: set[tuple[int, int]] = set()
    rows = columns.shape[1]

    @cache
    def tested(start: int, end: int) -> tuple[int, float, float]:
        row, shuffled, strict = _best_split(columns[:, start:end], shortest, rows)
        return start + row, shuffled, strict

    def move(windows: np.ndarray, is_new: bool) -> tuple[np.ndarray, np.ndarray]:
        splits, shuffled, strict = np.transpose([*map(tested, windows[0], windows[2])])
        return splits, strict if is_new else shuffled

    while True:
        # As in Benjamini and Hochberg's test, each of k segments has k times the level.
        ends = eliminate(ends, partial(move, is_new=False), threshold - np.log(len(ends) - 1))
        found = []
        for start, end in set(pairwise(ends)) - searched:
            proposed = _proposals(columns[:, start:end], shortest, threshold + np.log(rows))
            inner = np.sort([start, *(start + row for row in proposed), end])
            for least in -np.inf, threshold:  # All are placed before any is judged.
                inner = eliminate(inner, partial(move, is_new=True), least)
            found += [*inner[1:-1]]
        if not found:
            return ends
        searched.update(pairwise(ends))
        ends = np.sort([*ends, *found])


def standardised(values: np.ndarray) -> np.ndarray:
    """Along the last axis. What is constant but for rounding becomes 0."""
    values = values - values.mean(-1, keepdims=True)
    variances = np.vecdot(values, values) / values.shape[-1]
    values *= ((variances > 1e-10) / np.sqrt(variances + 1e-20))[..., None]
    return values


def ranks_of(columns: np.ndarray) -> np.ndarray:
    """Middle ranks (d, n), from 0 to 1. A missing cell has the middle one."""
    ranks = np.full(columns.shape, 0.5, np.float32)
    for filling, column, present in zip(ranks, columns, ~np.isnan(columns), strict=True):
        if present.any():
            ranking = Ranking.of(column[present])
            filling[present] = ranking.ranks[ranking.of_row]
    return ranks


def _features(columns: np.ndarray) -> list[np.ndarray]:
    """Families of standardised features (k, n), for the level, spread, shape and dependence."""
    (d, n), ranks = columns.shape, ranks_of(columns)
    scores = standardised(normal_quantiles(ranks))
    # The sums of a few squares or products are nearly normal only if no value or row is large.
    bounded = scores.clip(-1.5, 1.5)
    factors, (left, right) = bounded / np.sqrt(4 + np.square(bounded).sum(0)), np.triu_indices(d, 1)
    if d > PAIRED_COLUMNS:
        factors = np.linalg.eigh(factors @ factors.T)[1][:, -PRINCIPAL_AXES:].T @ factors
        left, right = np.triu_indices(PRINCIPAL_AXES)
    count = next((count for most, count in WAVES.items() if d <= most), 0)
    waves = np.cos(np.pi * np.arange(1, count + 1, dtype=np.float32)[:, None, None] * ranks)
    families = [scores, bounded**2, waves, factors[left] * factors[right]]
    if d <= PAIRED_WAVE_COLUMNS:
        families.append(waves[[0, 1, 1]][:, left] * waves[[1, 0, 1]][:, right])
    return [standardised(family.reshape(-1, n)) for family in families if family.size]


def _evidence_of(chi_square: np.ndarray, freedom: np.ndarray | float) -> np.ndarray:
    """−log of Chernoff's bound on the chance of exceeding it. Below the mean it breaks ties."""
    ratio = chi_square / freedom
    return freedom / 2 * (ratio - 1 - np.log(np.maximum(ratio, 1))) / np.where(ratio < 1, 100, 1)


class Families(NamedTuple):
    """Cumulative sums (n + 1, k) of all features, and each family's place and whitening."""

    sums: np.ndarray
    places: list[slice]
    whitenings: tuple[np.ndarray, ...]
    freedoms: np.ndarray

    @classmethod
    def of(cls, features: list[np.ndarray], by_differences: bool = False) -> "Families":
        """The noise may come from the differences of neighbouring rows, which few changes touch."""
        ends = [0, *accumulate(map(len, features))]
        places, n = [slice(*pair) for pair in pairwise(ends)], features[0].shape[1]
        noises = (np.diff(family) / 2**0.5 if by_differences else family for family in features)
        deviations, whitenings, freedoms = zip(*map(_whitening, noises), strict=True)
        sums = np.zeros((n + 1, ends[-1]), np.float32)
        for family, unit, place in zip(features, deviations, places, strict=True):
            np.cumsum(family.T / unit, 0, out=sums[1:, place])
        freedom = np.array(freedoms, np.float32)
        if by_differences:  # The rows are then whitened out of sample, which lengthens them.
            freedom *= 1 + 1.5 * freedom / n
        return cls(sums, places, whitenings, freedom)

    def gaps(self, start: np.ndarray, split: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The means after the splits less those before them (k, splits), in standard errors."""
        share = ((split - start) / (end - start)).astype(np.float32)
        first = self.sums.take(start, 0)
        gaps = share[..., None] * (self.sums.take(end, 0) - first)
        gaps += first
        gaps -= self.sums.take(split, 0)
        errors = np.sqrt(share * (end - split).astype(np.float32))
        # Sums and maxima over the features are much quicker with that axis first in memory.
        return np.divide(gaps.reshape(split.size, -1).T, errors.ravel(), order="C")

    def evidence(self, gaps: np.ndarray) -> np.ndarray:
        """That of each family and then of the best single feature, by the normal approximation."""
        pairs = zip(self.whitenings, self.places, strict=True)
        whites = (whitening @ gaps[place] for whitening, place in pairs)
        chi_squares = np.array([np.einsum("ks,ks->s", white, white) for white in whites])
        single = _evidence_of(np.square(gaps).max(0), 1) - np.log(len(gaps))
        return np.vstack([_evidence_of(chi_squares, self.freedoms[:, None]), single])

    def gain(
        self, start: np.ndarray, split: np.ndarray, end: np.ndarray, noise: np.ndarray | int = 1
    ) -> np.ndarray:
        """The best evidence for each split, net of the search, if the gaps have this `noise`."""
        evidence = self.evidence(self.gaps(start, split, end) / noise).max(0).reshape(split.shape)
        return evidence - search_cost(len(self.sums), start, split, end)


def _whitening(noise: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The deviations, a matrix that then whitens but for a ridge, and the degrees of freedom."""
    (k, n), covariance = noise.shape, (noise @ noise.T).astype(float) / noise.shape[1]
    deviations = np.sqrt(covariance.diagonal() + 1e-3)
    correlation = covariance / np.outer(deviations, deviations)
    ridge = RIDGE + np.trace(correlation) / n
    whitening = np.linalg.inv(np.linalg.cholesky(correlation + ridge * np.eye(k)))
    freedom = max(k - ridge * np.square(whitening).sum(), 1)
    return deviations.astype(np.float32), whitening.astype(np.float32), freedom


def _proposals(columns: np.ndarray, shortest: int, threshold: float) -> list[int]:
    """The ends of intervals that differ from the other rows, as in circular binary segmentation.

    The lengths grow by half, and intervals of one length overlap by two thirds (Kovács's seeded
    intervals). Of those that meet, only the one with the most evidence is kept.
    """
    if (n := columns.shape[1]) < 2 * shortest:
        return []
    families = Families.of(_features(columns), by_differences=True)
    scales = np.geomspace(shortest, n // 2, int(np.log(n / shortest) / np.log(1.5)) + 1).astype(int)
    grids = [np.linspace(0, n - length, 3 * n // length).astype(int) for length in scales]
    starts, lengths = np.concatenate(grids), np.repeat(scales, [*map(len, grids)])
    ends, errors = starts + lengths, np.sqrt(lengths * (1 - lengths / n), dtype=np.float32)
    # A single change is seldom at an end of the grid, so an interval that needs only one has slack.
    evidence = np.log(lengths) + np.where((starts > 0) & (ends < n), -MARGIN, MARGIN)
    for some in np.array_split(np.arange(len(starts)), 1 + len(starts) // INTERVALS_AT_ONCE):
        sums = families.sums.take(ends[some], 0) - families.sums.take(starts[some], 0)
        evidence[some] += families.evidence(np.divide(sums.T, errors[some], order="C")).max(0)
    found, taken = [], np.zeros(n, bool)
    for i in np.argsort(-evidence)[: np.count_nonzero(evidence + 2 * MARGIN > threshold)]:
        if not taken[starts[i] : ends[i]].any():
            taken[max(starts[i] - shortest, 0) : ends[i] + shortest] = True
            found += [starts[i], ends[i]]
    return [row for row in found if shortest <= row <= n - shortest]


def _best_split(columns: np.ndarray, shortest: int, rows: int) -> tuple[int, float, float]:
    """The likeliest change in a stretch, and its evidence against a shuffle and against a drift."""
    n, features = columns.shape[1], _features(columns)
    families, window = Families.of(features), np.array([[0], [n // 2], [n]])
    window[1], _ = best_splits(families.gain, shortest, window)
    # A contrast is the combination of a family, or the one feature, that differs most at the row.
    row, gaps, contrasts, evidence = window[1, 0], families.gaps(*window), [], []
    for i in np.argsort(-families.evidence(gaps)[:, 0])[:2]:
        if i < len(features):
            white = families.whitenings[i] @ gaps[families.places[i], 0]
            contrast = standardised(white @ families.whitenings[i] @ features[i])
            chi_square, freedom, paid = white @ white, families.freedoms[i], 0.0
        else:
            j = np.abs(gaps).argmax()
            contrast = np.sign(gaps[j]) * np.vstack(features)[j]
            chi_square, freedom, paid = gaps[j, 0] ** 2, 1, np.log(len(gaps))
        paid += search_cost(rows, 0, row, n)
        contrasts.append(contrast)
        evidence.append(_evidence(contrast, row, chi_square, freedom, paid))
    # Ranks cannot see how wide a jump is, so the values may place it better.
    values = np.vstack([*map(filled, columns[~np.isnan(columns).all(1)]), contrasts[0]])
    row = _likeliest_step(values, max(row - NEAR, shortest), min(row + NEAR, n - shortest))
    shuffled, strict = np.max(evidence, 0) - MARGIN
    return row, shuffled, strict


def _evidence(
    contrast: np.ndarray, row: int, chi_square: float, freedom: float, paid: float
) -> tuple[float, float]:
    """Against a shuffle of the rows, and the lesser of that and the step's lead over a drift."""
    n, chi_square = len(contrast), chi_square * _tail_correction(contrast, row)
    left = np.concatenate([part - part.mean() for part in np.split(contrast, [row])])
    # The long-run variance is that of an AR(1), or Bartlett's, if either is clear of its noise.
    squares, sums = left @ left + 1e-9, past_means(left) * np.minimum(SPANS[:, None], np.arange(n))
    rho = min(left[1:] @ left[:-1] / squares, 1 - 1 / n)
    short = (1 + rho) / (1 - rho) if rho > n**-0.5 else 1
    long = max(short, *np.vecdot(sums, sums) / SPANS / squares / (1 + np.sqrt(4 * SPANS / (3 * n))))
    shuffled = _evidence_of(chi_square / np.array([short, long]), freedom) - paid
    # In dependent rows, a step more easily leads a drift by chance.
    lead = drift_cost(contrast) - drift_cost(left) - 3 * np.log(long)
    return shuffled[0], min(shuffled[1], lead)


def _tail_correction(contrast: np.ndarray, row: int) -> float:
    """Chernoff's bound for a shuffle over the normal one, which is too thin for rare values."""
    n, total, share = len(contrast), contrast[row:].sum(), 1 - row / len(contrast)
    total, share = (total, share) if share < 0.5 else (-total, 1 - share)
    tilts = TILTS * total / (n * share * (1 - share))
    exponents = tilts[:, None] * contrast
    tops = exponents.max(1)
    # The offsets keep the expected number of rows on the short side near the true one.
    offsets = tops + np.log(np.exp(exponents - tops[:, None]).mean(1))
    logs = np.log1p(share * np.expm1(exponents - offsets[:, None])).sum(1)
    bound = (tilts * total - offsets * share * n - logs).max()
    return max(bound, 0) / (total**2 / (2 * n * share * (1 - share)) + 1e-9)


def _likeliest_step(values: np.ndarray, first: int, last: int) -> int:
    """The row, from `first` to `last`, at which a step explains the most of any one column."""
    n, splits = values.shape[1], np.arange(first, last + 1)
    values = values - values.mean(1, keepdims=True, dtype=float)
    shares = values.cumsum(1)[:, splits - 1] ** 2 / (np.vecdot(values, values)[:, None] + 1e-300)
    return int(splits[(shares.max(0) / (splits * (n - splits))).argmax()])
