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
from jaxbreg.applications.study.estimators import Method, fit_all
from jaxbreg.core.batch.driver import map_in_threads

BLOCK_POINTS = 4_000_000


class Block(NamedTuple):
    """One estimator's results on consecutive replicates."""

    cell: Cell
    replicates: range
    l1: np.ndarray
    status: np.ndarray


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

    def fit_model(model: jb.Model) -> dict[Method, jb.Fit]:
        own = [method for method in methods if method.model == model]
        return dict(zip(own, fit_all(model, [m.score for m in own], xs, ys), strict=True))

    with jax.enable_x64(True):
        # Side by side, so that their compilations overlap.
        fits = ChainMap(*map_in_threads(fit_model, list(dict.fromkeys(m.model for m in methods))))
        blocks = []
        for estimator in estimators:
            fit = fits[estimator.method]
            l1 = (
                jb.corrected_l1(fit.l1, outliers / (n + outliers))
                if estimator.corrected
                else fit.l1
            )
            cell = Cell(estimator.name, estimator.alpha, n, outliers)
            blocks.append(Block(cell, replicates, np.asarray(l1), np.asarray(fit.status)))
    return blocks
