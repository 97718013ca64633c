"""`jaxbreg verify`: print each claim's error, and fail if one is over its tolerance."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from jaxbreg.batch.cores import map_in_threads
from jaxbreg.cli.verify_kde import kde_minimises_tsallis
from jaxbreg.config import Entry, InputError
from jaxbreg.theory.verify.claims import Claims
from jaxbreg.theory.verify.setting import ClaimSetting
from jaxbreg.theory.verify.verdict import Verdict


def verify(config: Path | None, as_json: bool) -> int:
    setting = ClaimSetting.parse(Entry({}) if config is None else Entry.read(config))
    checks = [*Claims(setting).checks(), kde_minimises_tsallis]
    with jax.enable_x64(True), tqdm(desc="verify", total=len(checks), disable=None) as progress:

        def run(check: Callable[[], Iterator[Verdict]]) -> list[Verdict]:
            found = list(check())
            progress.update()
            return found

        try:
            # Neighbours wait on the same compilation, so start from both ends.
            order = sorted(checks, key=lambda c: min(checks.index(c), checks[::-1].index(c)))
            found = dict(zip(order, map_in_threads(run, order), strict=True))
            findings = [finding for check in checks for finding in found[check]]
        except ValueError as error:
            raise InputError(f"the claims cannot be checked in this setting: {error}") from None
    claims = [finding for finding in findings if finding.tolerance is not None]
    printed = [finding for finding in findings if finding.tolerance is None]
    failed = sum(not claim.passed for claim in claims)
    if as_json:
        report = {
            "passed": not failed,
            "claims": [_record(c) | {"tolerance": c.tolerance, "passed": c.passed} for c in claims],
            "as_printed": [_record(finding) for finding in printed],
        }
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        width = max(len(finding.claim) for finding in findings)
        for c in claims:
            verdict = "ok  " if c.passed else "FAIL"
            print(f"{verdict} {c.claim:{width}}  error {c.error:7.1e}  tolerance {c.tolerance:.0e}")
        print("\nThe sources' formulas as printed, with their relative errors:")
        for finding in printed:
            print(f"off  {finding.claim:{width}}  error {finding.error:7.3g}")
    print(f"{len(claims) - failed} of {len(claims)} claims hold", file=sys.stderr)
    return 1 if failed else 0


def _record(finding: Verdict) -> dict[str, Any]:
    def number(value: float) -> float | None:
        return value if math.isfinite(value) else None

    details = {key: number(value) for key, value in finding.details.items()}
    return {"claim": finding.claim, "error": number(finding.error), "details": details}
