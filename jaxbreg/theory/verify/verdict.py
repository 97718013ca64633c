"""One line of the report."""

from typing import NamedTuple


class Verdict(NamedTuple):
    """A claim and its relative error. A formula as printed has no tolerance: it is only shown."""

    claim: str
    error: float
    tolerance: float | None
    details: dict[str, float] = {}

    @property
    def passed(self) -> bool:
        return self.tolerance is None or self.error <= self.tolerance
