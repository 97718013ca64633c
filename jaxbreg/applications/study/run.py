"""Run a study's fits, a block of replicates at a time."""

import itertools
from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

import jaxbreg as jb
from jaxbreg.applications.study.design import Cell, Design
from jaxbreg.applications.study.estimators import Estimates, Method, Route, estimate
from jaxbreg.core.batch.driver import map_in_threads

BLOCK_POINTS = 4_000_000


class Block(NamedTuple):
    """One estimator's results on consecutive replicates."""

    cell: Cell
    replicates: range
    estimates: Estimates


def run(design: Design) -> Iterator[Block]:
    settings = list(itertools.product(design.outliers, design.sizes))
    total = design.replicates * sum(len(design.estimators_for(count)) for count, _ in settings)
    with tqdm(total=total, unit="fit", desc="study", mininterval=0.5) as progress:
        for outliers, n in settings:
            size = max(1, BLOCK_POINTS // (2 * (n + outliers)))
            for first in range(0, design.replicates, size):
                replicates = range(first, min(first + size, design.replicates))
                for block in run_block(design, n, outliers, replicates):
                    progress.update(len(replicates))
                    yield block


def run_block(design: Design, n: int, outliers: int, replicates: range) -> list[Block]:
    xs, ys = np.stack([design.draw(n, outliers, index) for index in replicates], 1)
    estimators = design.estimators_for(outliers)
    methods = list(dict.fromkeys(estimator.method for estimator in design.estimators))

    def follow(route: Route) -> dict[Method, Estimates]:
        own = [method for method in methods if method.route == route]
        found = estimate(route, [method.score for method in own], xs, ys, design.coverage)
        return dict(zip(own, found, strict=True))

    with jax.enable_x64(True):
        # Side by side, so that their compilations overlap.
        found = ChainMap(*map_in_threads(follow, list(dict.fromkeys(m.route for m in methods))))
        blocks = []
        for estimator in estimators:
            l1, status, interval = found[estimator.method]
            if estimator.corrected:
                share = outliers / (n + outliers)
                l1, interval = (np.asarray(jb.corrected_l1(part, share)) for part in (l1, interval))
            cell = Cell(estimator.name, estimator.alpha, n, outliers)
            blocks.append(Block(cell, replicates, Estimates(l1, status, interval)))
    return blocks
