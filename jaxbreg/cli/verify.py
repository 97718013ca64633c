"""`jaxbreg verify`: print each claim's error, and fail if one is over its tolerance."""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

from jaxbreg.batch.cores import map_in_threads
from jaxbreg.config import Entry, InputError
from jaxbreg.core.scores import Tsallis
from jaxbreg.core.values import Signed
from jaxbreg.data.inputs import checked_one
from jaxbreg.estimators.density.kde import kde
from jaxbreg.estimators.density.penalised_density import grid_fits
from jaxbreg.theory.verify import Claims, Verdict


def verify(config: Path | None, as_json: bool) -> int:
    verdicts = _check_all(Claims(Entry({}) if config is None else Entry.read(config)))
    claims = [verdict for verdict in verdicts if verdict.tolerance is not None]
    skipped = [verdict for verdict in verdicts if verdict.skipped]
    printed = [verdict for verdict in verdicts if verdict.tolerance is None and not verdict.skipped]
    failed = sum(not claim.passed for claim in claims)
    if as_json:
        report = {
            "passed": not failed,
            "claims": [_record(c) | {"tolerance": c.tolerance, "passed": c.passed} for c in claims],
            "skipped": [{"claim": verdict.claim, "reason": verdict.skipped} for verdict in skipped],
            "as_printed": [_record(verdict) for verdict in printed],
        }
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        width = max(len(verdict.claim) for verdict in verdicts)
        for c in claims:
            mark = "ok  " if c.passed else "FAIL"
            print(f"{mark} {c.claim:{width}}  error {c.error:7.1e}  tolerance {c.tolerance:.0e}")
        for verdict in skipped:
            print(f"skip {verdict.claim:{width}}  {verdict.skipped}")
        print("\nThe sources' formulas as printed, with their relative errors:")
        for verdict in printed:
            print(f"off  {verdict.claim:{width}}  error {verdict.error:7.3g}")
    unchecked = f", and {len(skipped)} are skipped" if skipped else ""
    print(f"{len(claims) - failed} of {len(claims)} claims hold{unchecked}", file=sys.stderr)
    return 1 if failed else 0


def _check_all(claims: Claims) -> list[Verdict]:
    checks = [*claims.checks(), _kde_minimises_tsallis()]
    with jax.enable_x64(True), tqdm(desc="verify", total=len(checks), disable=None) as progress:

        def run(check: Iterator[Verdict]) -> list[Verdict]:
            verdicts = list(check)
            progress.update()
            return verdicts

        try:
            # Each has a thread, so that some can trace while the others compile.
            return sum(map_in_threads(run, checks, spare=len(checks)), [])
        except ValueError as error:
            raise InputError(f"the claims cannot be checked in this setting: {error}") from None


def _kde_minimises_tsallis() -> Iterator[Verdict]:
    """A KDE minimises a penalised Tsallis score. The claim is here because `theory` has no KDE.

    The score is minimised on two grids, and Richardson's step removes their second-order error.
    The coarse one is twice as long, so that both have one shape and compile once.
    """
    grid, bandwidth = np.linspace(-12, 12, 241), 0.6
    data = np.array([-2.0, -1.0, -1.0, 0.0, 2.0, 3.0])  # Each is a node of both grids.
    sample, _ = checked_one(data, None, None)

    def error(actual: np.ndarray, expected: np.ndarray) -> float:
        return float(np.abs(actual - expected).max() / expected.max())

    for order, kernel in (1, "laplace"), (2, "second_derivative"):
        # The score of order 2 is twice ½∫f² − E f, so its penalty is doubled too.
        penalties = [2 * bandwidth ** (2 * order)]
        coarse, fine = (
            next(grid_fits(Tsallis(2), Signed, nodes, sample, penalties, order, len(nodes)))[0]
            for nodes in (2 * grid, grid)
        )
        minimiser = (4 * fine[::2] - coarse[np.abs(grid) < 6.01]) / 3
        estimate = kde(data, kernel=kernel, bandwidth=bandwidth)(grid[::2])
        claim = f"Tsallis score with a penalty on derivative {order} gives the {kernel} KDE"
        yield Verdict(claim, error(estimate, minimiser), 2e-4)
        if order == 1:
            printed = estimate * len(data) ** 0.5  # The source has 1 / 2√(λn) for 1 / 2n√λ.
            yield Verdict("The Laplace KDE's constant, as printed", error(printed, minimiser), None)


def _record(verdict: Verdict) -> dict[str, object]:
    def number(value: float) -> float | None:
        return value if math.isfinite(value) else None

    details = {key: number(value) for key, value in verdict.details.items()}
    return {"claim": verdict.claim, "error": number(verdict.error), "details": details}
