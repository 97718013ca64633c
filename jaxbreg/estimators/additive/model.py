"""The fitted sum of terms."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxbreg.estimators.additive.search import search
from jaxbreg.estimators.additive.terms import Term
from jaxbreg.estimators.additive.views import Axis, View
from jaxbreg.estimators.evaluation import Evaluation
from jaxbreg.estimators.pool import FITTED_ROWS, Pool
from jaxbreg.estimators.scaling import Bulk, Scaling

#: With this many nats of evidence, more rows would move a distance by about 2% of itself.
AMPLE_EVIDENCE = 1000
CHUNK = 20_000


@dataclasses.dataclass(frozen=True)
class AdditiveRatio:
    scaling: Scaling
    bulk: Bulk
    columns: list[Axis]
    terms: list[Term]
    bases: list[np.ndarray]
    theta: np.ndarray
    covariance: np.ndarray

    def describe(self, names: Sequence[str]) -> str:
        varying = [names[j] for j in self.scaling.varying]
        parts = list(dict.fromkeys(term.describe(varying) for term in self.terms))
        parts[4:] = [f"{len(parts) - 4} more terms"] if len(parts) > 5 else parts[4:]
        return "logistic score; log-ratio " + (" + ".join(parts) or "0, as no difference was found")

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.with_deviation(points)[0]

    def with_deviation(self, points: np.ndarray) -> np.ndarray:
        """The log-ratio and its standard error, shape (2, m)."""
        found = np.empty((2, len(points)))
        for first in range(0, len(points), CHUNK):
            view = View(self.scaling(points[first : first + CHUNK]), self.bulk, self.columns)
            parts = (t.features(view) @ b for t, b in zip(self.terms, self.bases, strict=True))
            features = np.hstack([np.ones((len(view.z), 1)), *parts])
            variance = np.einsum("ij,ij->i", features @ self.covariance, features)
            found[:, first : first + CHUNK] = features @ self.theta, np.sqrt(np.abs(variance))
        return found


def fit_additive(pool: Pool, rng: np.random.Generator) -> tuple[AdditiveRatio, Evaluation]:
    # A faint difference needs more rows, and can afford them, as it has few terms.
    for most in FITTED_ROWS, 8 * FITTED_ROWS:
        rows, part = pool.thinned(rng, most)
        scaling = Scaling.of(part.points, part.mixture)
        view = View.of(scaling(part.points), part.mixture)
        best, rival, evidence = search(part, view, rng)
        if evidence > AMPLE_EVIDENCE or len(rows) == len(pool.points):
            break
    # The fit is of the odds of x against y, which are the ratio times the ratio of the sizes.
    prior_odds = np.log(part.sizes[0] / part.sizes[1])
    theta = np.append(best.fit.theta[0] - prior_odds if best.groups else 0, best.fit.theta[1:])
    terms, bases = [g.term for g in best.groups], [g.basis for g in best.groups]
    ratio = AdditiveRatio(
        scaling, view.bulk, view.columns, terms, bases, theta, best.fit.inverse_hessian
    )
    values, deviation = ratio.with_deviation(pool.points)
    evaluation = Evaluation.of(pool, values, rows, part, best.fit.held_out - prior_odds)
    turned_down = None if best.groups else rival.fit.index - prior_odds
    return ratio, evaluation._replace(deviation=deviation, rival=turned_down)
