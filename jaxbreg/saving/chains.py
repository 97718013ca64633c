"""The record of a telescoping ratio.

Each standardised column goes through an increasing map, which is linear between its `knots` and
beyond them. A column with one knot is left as it is. The log-ratio is the sum of the normals'
logarithms, with alternating signs, and of the kernel sums, over the number of pairs of normals.
"""

import numpy as np

from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.kernels.normal_scores import KNOT_SCORES, NormalScores
from jaxbreg.estimators.kernels.telescoping import Telescope
from jaxbreg.estimators.kernels.waymarks import Correction, Normal
from jaxbreg.saving import Record


def write_chain(chain: Telescope) -> Record:
    scores, normals, kernels = chain.scores, chain.normals, chain.corrections
    counts = [len(np.unique(knots)) for knots in scores.knots.T]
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
        "kernel_sums": {
            "means": kernels.frame.mean,
            "whitenings": kernels.frame.whitening,
            "centres": kernels.centres,
            "widths": kernels.width,
            "offsets": kernels.offset,
            "weights": kernels.weights,
        },
    }


def read_chain(record: Record) -> Telescope:
    def filled(columns: list[np.ndarray], length: int) -> np.ndarray:
        return np.stack(
            [np.pad(column, (0, length - len(column)), "edge") for column in columns], 1
        )

    scores = NormalScores(
        Scaling(record["centre"], record["spread"]),
        filled(record["knots"], len(KNOT_SCORES)),
        filled(record["slopes"], len(KNOT_SCORES) + 1),
        record["at_first_knots"],
    )
    normals, sums = record["normals"], record["kernel_sums"]
    frames = Normal(sums["means"], sums["whitenings"], 0 * sums["offsets"])
    return Telescope(
        scores=scores,
        normals=Normal(normals["means"], normals["whitenings"], normals["peaks"]),
        corrections=Correction(
            frames, sums["centres"], sums["widths"], sums["offsets"], sums["weights"]
        ),
        margin=0.0,
        links=record["links"],
        gap=record["unbridged_because"],
    )
