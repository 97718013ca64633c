"""Run a study's fits, a block of replicates at a time."""

from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

import jaxbreg as jb
from jaxbreg.applications.study import data
from jaxbreg.applications.study.design import Design
from jaxbreg.applications.study.estimators import Estimates, Method, Route, estimate
from jaxbreg.batch.cores import cores, even_share, map_in_threads
from jaxbreg.batch.devices import local_devices, replicates_that_fit
from jaxbreg.batch.map_batch import Strategy, is_wide

POINTS_A_CORE = 2_000_000
MOST_LINES = 2**18  # of results, from one process for one block


class Block(NamedTuple):
    """Consecutive replicates of one setting. `room` is the length of a full block."""

    n: int
    outliers: int
    first: int
    length: int
    room: int

    @property
    def replicates(self) -> range:
        return range(self.first, self.first + self.length)

    def share(self, rank: int, processes: int) -> "Block":
        start, stop = (self.length * edge // processes for edge in (rank, rank + 1))
        room = -(-self.room // processes)
        return self._replace(first=self.first + start, length=stop - start, room=room)


def blocks(design: Design, done: int, strategy: Strategy, processes: int) -> Iterator[Block]:
    """The work that is left after the first `done` replicates, counted through the settings."""
    for index, (n, outliers) in enumerate(design.settings):
        if is_wide(strategy):
            most = replicates_that_fit(2 * 8 * data.padded_rows(design, n + outliers))
        else:
            most = max(1, cores() * POINTS_A_CORE // (2 * max(n + outliers, data.TILE)))
        most = min(most, MOST_LINES // len(design.estimators))
        room = even_share(design.replicates, most * processes)
        for first in range(max(done - index * design.replicates, 0), design.replicates, room):
            yield Block(n, outliers, first, min(room, design.replicates - first), room)


@jax.enable_x64(True)
def run_block(design: Design, block: Block, strategy: Strategy) -> list[Estimates]:
    """The estimates of each of `design.estimators_for` the block."""
    n, outliers, first, length, room = block
    # On devices every block is drawn full, because each shape compiles anew.
    xs, ys = (
        data.draw_on_devices(design, n, outliers, range(first, first + room))
        if is_wide(strategy)
        else data.draw(design, n, outliers, block.replicates)
    )
    methods = list(dict.fromkeys(estimator.method for estimator in design.estimators))

    def follow(route: Route) -> dict[Method, Estimates]:
        own = [method for method in methods if method.route == route]
        scores = [method.score for method in own]
        return dict(
            zip(own, estimate(route, scores, xs, ys, design.coverage, strategy), strict=True)
        )

    # Side by side their compilations overlap, but programs that span devices could deadlock.
    spans_devices = is_wide(strategy) and len(local_devices()) > 1
    routes = list(dict.fromkeys(method.route for method in methods))
    found = ChainMap(
        *(map(follow, routes) if spans_devices else map_in_threads(follow, routes, len(routes)))
    )
    results = []
    for estimator in design.estimators_for(outliers):
        l1, status, interval = (part[:length] for part in found[estimator.method])
        if estimator.corrected:
            share = outliers / (n + outliers)
            l1, interval = (np.asarray(jb.corrected_l1(part, share)) for part in (l1, interval))
        results.append(Estimates(l1, status, interval))
    return results
