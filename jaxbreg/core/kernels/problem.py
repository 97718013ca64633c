"""The score of a kernel sum at any width and ridge, and its value on held-out rows."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxbreg.core.models.kernel import KernelsOfDistances, linked, squared_distances
from jaxbreg.core.numerics.calculus import Expansion, expand_columns
from jaxbreg.core.numerics.linalg import gram, matmul, matvec
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.problem import Problem
from jaxbreg.core.scores import Score
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Signed

FOLDS = 5


@dataclasses.dataclass(frozen=True)
class Witness(Score):
    """2 E_q f − 2 E_p f. With ∫ f² it is the least-squares score of a density difference."""

    def data_term(self, g: Signed) -> Array:
        return 2 * g.value

    base_term = data_term


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class IndexScore:
    """A score as a function of the index, which is r − 1 if `linear` and otherwise log r.

    Attributes:
        null, factors: the two samples' terms at no difference, and the score's slopes in them.
        curvature: the score's second derivative there, which is the unit of the ridges.
        tame: whether a long Newton step can be trusted: the terms are convex in a linear index, or
            both have the same curvature in log r, as the logistic score's do.
    """

    score: Score
    linear: bool = dataclasses.field(metadata={"static": True})
    null: Any = None
    factors: Any = None
    curvature: Any = None
    tame: Any = None

    @classmethod
    def of(cls, score: Score, linear: bool, dtype: Any) -> "IndexScore":
        null = jnp.concatenate(cls(score, linear).terms(jnp.zeros(1, dtype)))
        factors = jax.grad(lambda means: score.combine(*means))(null)
        partial_score, probes = cls(score, linear, null, factors), jnp.arange(-3, 4, dtype=dtype)
        of_x, of_y = (partial_score.expanded(side, probes).hessian for side in range(2))
        # A difference's kernels overlap more than a ratio's vary, so they need more of a ridge.
        unit = jnp.asarray(10, dtype) if isinstance(score, Witness) else of_x[3] + of_y[3]
        faults = -jnp.minimum(of_x, of_y) if linear else jnp.abs(of_x - of_y)
        return cls(score, linear, null, factors, unit, (faults <= 1e-3 * unit).all())

    def terms(self, index: Array) -> tuple[Array, Array]:
        """As for a row of x, and as for one of y."""
        g, score = linked(index.ravel(), self.linear), self.score
        return score.data_term(g).reshape(index.shape), score.base_term(g).reshape(index.shape)

    def expanded(self, side: int, index: Array) -> Expansion:
        """The score of rows of one sample, and its derivatives. Each is (n,)."""
        found = expand_columns(lambda at: self.terms(at[0])[side], index[None], 2)
        return Expansion(*(self.factors[side] * part.ravel() for part in found))

    def derivatives(self, side: Array, index: Array) -> tuple[Array, Array]:
        """The slope of a row's score, and its curvature.

        Unless `tame`, the curvature is its mean over the two samples, as in Fisher scoring. A step
        would otherwise overshoot where y has few rows.
        """
        x, y = (self.expanded(own, index) for own in range(2))
        chance = 1 / (1 + jnp.maximum(linked(index, self.linear).value, 0))  # of a row of y
        chance = jnp.where(self.tame, side, chance)
        curvature = jnp.maximum((1 - chance) * x.hessian + chance * y.hessian, 0)
        return jnp.where(side, y.gradient, x.gradient), curvature


class Step(NamedTuple):
    """The minima of the score's quadratic model. With folds, there is a leading axis of the fits
    without each, and last the whole fit.
    """

    axes: Array  # (1 + k, 1 + k): columns along which the Hessian is diagonal, the offset's first
    inverses: Array  # (ridges, 1 + k): of its curvatures, with each ridge
    thetas: Array  # (ridges, 1 + k); NaN where there is no minimum


class _Tile(NamedTuple):
    """Some rows of one sample, each with the score slope · index + curvature · index² / 2."""

    side: Array
    features: Array
    weights: Array
    slope: Array
    curvature: Array
    share: Array  # of the row that is one observation
    fold: Array


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class KernelProblem:
    """Two samples, as squared distances from k centres.

    Attributes:
        score: of `Witness()` for a density difference, whose weights then sum to 0.
        samples: for each row a 0, which makes the offset's feature, and its k distances; then its
            fold, if `folded`. Otherwise rows are held out one at a time.
        between: the distances between the centres, (k, k).
        sizes: for each sample of counts its size, and otherwise 0.
        columns: how many columns vary.
    """

    score: IndexScore
    samples: Tiles
    between: Array
    sizes: Array
    columns: Array
    folded: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        score: Score,
        samples: Tiles,
        sizes: Array,
        centres: Array,
        spread: Array,
        linear: bool,
        folds: Array | None = None,
    ) -> "KernelProblem":
        """`spread` (d,) has the columns' units, inf for a constant. `folds` has shape (2, n)."""
        lifted = jnp.concatenate([centres[:1], centres])
        scales = (jnp.arange(len(lifted)) > 0)[:, None] / spread[None]
        points = squared_distances(samples.points, lifted, scales)
        if folds is not None:
            points = jnp.concatenate([points, folds[:, None].astype(points.dtype)], 1)
        between = squared_distances(centres.T[None], centres, scales[1:])[0]
        columns = jnp.isfinite(spread).sum().astype(spread.dtype)
        samples = dataclasses.replace(samples, points=points)
        by_index = IndexScore.of(score, linear, spread.dtype)
        return cls(by_index, samples, between, sizes, columns, folds is not None)

    @property
    def is_difference(self) -> bool:
        return isinstance(self.score.score, Witness)

    def model(self, width: Array) -> KernelsOfDistances:
        """Wide kernels are nearly constant. Shifted to near 0, their Gram matrix keeps digits."""
        means = jnp.exp(self.between / (-2 * width**2)).mean(1)
        shift = jnp.append(0 * width, 0 * means if self.is_difference else means)
        basis = jnp.zeros((len(shift), len(shift)), shift.dtype)
        return KernelsOfDistances(width, shift, basis, self.score.linear, self.is_difference)

    def with_ridge(self, model: KernelsOfDistances, ridge: Array) -> Problem:
        """The score plus (ridge / 2) ‖weights‖²."""
        overlaps = self._overlaps(model) if self.is_difference else None
        penalty = Partial(_penalty, ridge, overlaps)
        return Problem(self.score.score, penalty, model, None, self.samples)

    def cross_validated(
        self, model: KernelsOfDistances, ridges: Array, around: KernelsOfDistances, theta: Array
    ) -> tuple[Step, Array, Array]:
        """A Newton step for each ridge from the fit (`around`, θ), its gain over no difference on
        held-out rows, and that gain's standard error.
        """

        def sums(fn: Callable[[_Tile], Any]) -> Any:
            return self.samples.sums(
                lambda *rows: fn(self._tile(model, around, theta, *rows)),
                jnp.arange(2, dtype=jnp.int32),
            )

        step = self._step(model, ridges, sums)
        means, total, first, second, implied = jnp.moveaxis(
            sums(partial(self._moments, step)), 1, 0
        )
        variances = jnp.maximum(second - 2 * means * first + means**2 * total, 0)
        # Where x has rows and y has none, a huge ratio gains much and seems to risk nothing.
        of_y = jnp.maximum(variances[1], (implied[0] - means[1] ** 2) * total[1])
        error = jnp.sqrt(self.score.factors**2 @ jnp.stack([variances[0], of_y]))
        null, combine = self.score.null, self.score.score.combine
        gain = combine(*null) - combine(*(null[:, None] + means))
        if self.is_difference:
            gain -= _squares(self._overlaps(model), self.whole(step).thetas)
        elif not self.folded:  # the offset moves against a held-out row, also with no difference
            slope = self.score.expanded(0, jnp.zeros(1, gain.dtype)).gradient
            gain += slope**2 * (total[0] + total[1]) / self.score.curvature
        return step, gain, error

    def held_out(self, model: KernelsOfDistances, theta: Array, step: Step) -> Array:
        """Each row's index (2, n) without it, for a step with one ridge from this fit."""
        samples, counts = self.samples, [self.samples.count(side) for side in range(2)]

        def fill(place: Array, found: Array) -> Array:
            side = (place >= counts[0]).astype(place.dtype)
            at = place - side * counts[0]
            tile = self._tile(model, model, theta, *samples.tile(side, at), side)
            own = self._without_own(step, tile)
            return lax.dynamic_update_slice(found, own, (side, at * samples.width))

        total = jnp.asarray(sum(counts), jnp.int32)
        return lax.fori_loop(0 * total, total, fill, jnp.zeros_like(samples.weights))

    def row_scores(self, indices: Array) -> Array:
        """Each row's part of the score, for indices (2, n)."""
        return jnp.stack([self.score.expanded(side, indices[side]).value for side in range(2)])

    def whole(self, step: Step) -> Step:
        """The step with no fold left out."""
        return Step(*(part[-1] for part in step)) if self.folded else step

    def _overlaps(self, model: KernelsOfDistances) -> Array:
        """The integral of each product of two kernels, over that of one's square."""
        overlaps = jnp.exp(self.between / (-4 * model.width**2))
        return jnp.where(overlaps > 1e-12, overlaps, 0)  # subnormal products are slow

    # Passes over the rows.

    def _tile(
        self,
        model: KernelsOfDistances,
        around: KernelsOfDistances,
        theta: Array,
        points: Array,
        weights: Array,
        side: Array,
    ) -> _Tile:
        index = theta @ around.features(points)
        slope, curvature = self.score.derivatives(side, index)
        slope, curvature = (
            jnp.where(weights != 0, weights * p, 0) for p in (slope - curvature * index, curvature)
        )
        share = 1 / jnp.maximum(weights * self.sizes[side], 1)
        return _Tile(side, model.features(points), weights, slope, curvature, share, points[:, -1])

    def _step(self, model: KernelsOfDistances, ridges: Array, sums: Callable[..., Any]) -> Step:
        def expansion(tile: _Tile, kept: Any = 1) -> tuple[Array, Array, Array]:
            features, mass = tile.features, (kept * tile.weights).sum()
            gradient = features @ (kept * tile.slope)
            if self.is_difference:  # its score is linear in the rows
                return mass, gradient, 0 * mass
            return mass, gradient, gram(features, features, kept * tile.curvature)

        if not self.folded:
            return self._minima(model, ridges, *(part[0] + part[1] for part in sums(expansion)[1:]))

        def by_fold(tile: _Tile) -> Any:
            return lax.map(lambda fold: expansion(tile, tile.fold == fold), jnp.arange(FOLDS + 1))

        # The last fold is empty, so that the fit without it is the whole fit.
        mass, *parts = (part.sum(1, keepdims=True) - part for part in sums(by_fold))
        parts = [jnp.einsum("sf...,sf->f...", part, 1 / mass) for part in parts]
        # A batched `eigh` waits for XLA's threads, and for ever if other fits hold them all.
        return lax.map(lambda one: self._minima(model, ridges, *one), parts)

    def _minima(
        self, model: KernelsOfDistances, ridges: Array, gradient: Array, hessian: Array
    ) -> Step:
        """The offset has no ridge, so it is eliminated first."""
        k, dtype = len(self.between), gradient.dtype
        if self.is_difference:
            centring = jnp.eye(k, dtype=dtype) - 1 / k
            block = 2 * matmul(centring, self._overlaps(model), centring)
            stiffness, means = jnp.ones((), dtype), jnp.zeros(k, dtype)
        else:
            stiffness, means = hessian[0, 0], hessian[0, 1:] / hessian[0, 0]
            block = hessian[1:, 1:] - stiffness * jnp.outer(means, means)
        finite = jnp.isfinite(block).all()
        values, vectors = jnp.linalg.eigh(jnp.where(finite, block, 0), symmetrize_input=False)
        lead = jnp.eye(k + 1, 1, dtype=dtype)
        axes = jnp.hstack([lead, jnp.vstack([-matmul(means[None], vectors), vectors])])
        curvatures = values[None] + ridges[:, None]
        usable = (
            finite & (stiffness > 0) & (curvatures[:, 0] > 4 * jnp.finfo(dtype).eps * values[-1])
        )
        curvatures = jnp.hstack([jnp.full((len(ridges), 1), stiffness), curvatures])
        inverses = jnp.where(usable[:, None], 1 / curvatures, jnp.nan)
        return Step(axes, inverses, -matmul(inverses * matvec(axes.T, gradient)[None], axes.T))

    def _without_own(self, step: Step, tile: _Tile) -> Array:
        """The rows' indices (ridges, n), each in the step that was taken without it."""
        if self.folded:
            each = jnp.einsum("frk,kn->frn", step.thetas[:FOLDS], tile.features)
            return jnp.select([tile.fold[None] == fold for fold in range(FOLDS)], list(each))
        index = matmul(step.thetas, tile.features)
        leverage = matmul(step.inverses, jnp.square(matmul(step.axes.T, tile.features)))
        leverage, curvature = leverage * tile.share[None], tile.curvature[None]
        slope = tile.slope[None] + curvature * index
        return index + leverage * slope / jnp.maximum(1 - leverage * curvature, 1e-4)

    def _moments(self, step: Step, tile: _Tile) -> Array:
        """Sums of the held-out terms less those of no difference, and of their squares.

        The last, from the rows of x, is the mean square of y's term if the fitted ratio is right.
        """
        index, null = self._without_own(step, tile), self.score.null
        of_x, of_y = (term - null[side] for side, term in enumerate(self.score.terms(index)))
        ratio = jnp.maximum(linked(index, self.score.linear).value, 1)
        implied = 0 * of_y if self.is_difference else of_y**2 / ratio
        parts = jnp.where(tile.side, of_y, of_x), implied
        terms, implied = [jnp.where(tile.weights[None] != 0, part, 0) for part in parts]
        weights, spread = tile.weights, tile.weights**2 * tile.share
        total = jnp.broadcast_to(spread.sum(), len(terms))
        return jnp.stack(
            [terms @ weights, total, terms @ spread, terms**2 @ spread, implied @ weights]
        )


def _squares(overlaps: Array, thetas: Array) -> Array:
    """∫ f² for each of `thetas`."""
    weights = thetas[:, 1:] - thetas[:, 1:].mean(1, keepdims=True)
    return (matmul(weights, overlaps) * weights).sum(1)


def _penalty(ridge: Array, overlaps: Array | None, theta: Array) -> Array:
    total = ridge / 2 * theta[1:] @ theta[1:]
    return (
        total
        if overlaps is None
        else total + theta[0] ** 2 / 2 + _squares(overlaps, theta[None])[0]
    )
