"""What users pass in, checked and in float64."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.core.sample import Sample
from jaxbreg.estimators.tables.encoding import Encoding
from jaxbreg.estimators.tables.table import as_table


class Data(NamedTuple):
    """Finite points (n, d), positive weights (n,) that sum to 1, and the number of observations."""

    points: np.ndarray
    weights: np.ndarray
    size: float

    @classmethod
    def of(cls, given: Any, name: str) -> "Data":
        """From an array or a `Sample`. Rows of weight 0 are left out."""
        points, weights = as_rows(given, name), row_weights(given, name)
        require_finite(points, name, weights > 0)
        if not weights.all():
            points, weights = points[weights > 0], weights[weights > 0]
        if len(points) < 2 or not points.size:
            raise ValueError(
                f"{name} {'has one row' if points.size else 'is empty'}. It needs at least 2 rows, "
                "as an array of shape (n,) or (n, d)."
            )
        size = given.given_size if isinstance(given, Sample) else None
        return cls(points, weights, effective_size(weights) if size is None else float(size))

    @property
    def are_counts(self) -> bool:
        """Whether the rows stand for more observations than their weights alone would be worth."""
        return self.size > effective_size(self.weights) * (1 + 1e-9)

    @property
    def left_out(self) -> np.ndarray:
        """The share of each row that is one observation."""
        return (
            np.minimum(1 / (self.weights * self.size), 1)
            if self.are_counts
            else np.ones_like(self.weights)
        )

    def take(self, rows: np.ndarray) -> "Data":
        weights = self.weights[rows]
        share = effective_size(weights) / effective_size(self.weights)
        return Data(self.points[rows], weights / weights.sum(), self.size * share)


def effective_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


def checked_pair(
    x: Any, y: Any, names: tuple[str, str] = ("x", "y"), columns: Sequence[str] | None = None
) -> tuple[Data, Data, Encoding]:
    (x, y), encoding = encoded(dict(zip(names, (x, y), strict=True)), columns)
    first, second = Data.of(x, names[0]), Data.of(y, names[1])
    if first.points.shape[1] != second.points.shape[1]:
        raise ValueError(
            f"{names[0]} has {first.points.shape[1]} columns but {names[1]} has "
            f"{second.points.shape[1]}. Rows are observations, and both need the same columns."
        )
    return first, second, encoding or Encoding.of_array(first.points.shape[1])


def checked_one(x: Any, weights: Any, columns: Sequence[str] | None) -> tuple[Data, Encoding]:
    if weights is not None and isinstance(x, Sample):
        raise ValueError("A Sample brings its own weights. Give those or weights=, not both.")
    (x,), encoding = encoded({"x": x}, columns)
    sample = Data.of(x if weights is None else Sample(x, weights), "x")
    return sample, encoding or Encoding.of_array(sample.points.shape[1])


def encoded(
    samples: dict[str, Any], columns: Sequence[str] | None
) -> tuple[list[Any], Encoding | None]:
    """Tables as arrays, and their encoding. Anything else is left as it is."""
    if columns is not None:
        columns = list(map(str, [columns] if isinstance(columns, str) else columns))
    tables = {
        name: table
        for name, given in samples.items()
        if (table := as_table(given, name, columns)) is not None
    }
    if not tables and columns is None:
        return list(samples.values()), None
    if len(tables) < len(samples):
        array = next(name for name in samples if name not in tables)
        raise ValueError(f"{array} is not a data frame, so its columns cannot be matched by name.")
    encoding = Encoding.of(tables, columns)
    return [encoding(table, name) for name, table in tables.items()], encoding


def as_rows(given: Any, name: str) -> np.ndarray:
    try:
        points = np.asarray((given if isinstance(given, Sample) else Sample(given)).points, float)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} is not an array of numbers: {error}") from None
    if points.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (n,) or (n, d), not {points.shape}.")
    return points[:, None] if points.ndim == 1 else points


def row_weights(given: Any, name: str) -> np.ndarray:
    """The weight of every row, normalised."""
    n = len(given.points if isinstance(given, Sample) else given)
    if not isinstance(given, Sample) or given.given_weights is None:
        return np.full(n, 1 / max(n, 1))
    weights = np.asarray(given.given_weights, float)
    if weights.shape != (n,):
        raise ValueError(f"{name} needs one weight a row, shape {(n,)}, not {weights.shape}.")
    for row in np.flatnonzero(~((weights >= 0) & (weights < np.inf)))[:1]:
        raise ValueError(
            f"{name} has the weight {weights[row]} in row {row}. Weights must be finite, and "
            "cannot be negative."
        )
    if not weights.any():
        raise ValueError(f"{name} is empty: it has no row of positive weight.")
    weights = weights / weights.max()
    return weights / weights.sum()


def require_finite(points: np.ndarray, name: str, counted: np.ndarray | None = None) -> None:
    if (finite := np.isfinite(points)).all():
        return
    for row, column in np.argwhere(~finite if counted is None else ~finite & counted[:, None])[:1]:
        value = "NaN" if np.isnan(points[row, column]) else points[row, column]
        raise ValueError(
            f"{name} holds {value} in row {row}, column {column} (counting from 0). "
            "Every value must be finite."
        )


def new_points(given: Any, encoding: Encoding) -> np.ndarray:
    """Points (m, d) to evaluate a fit at. One point may be given without its first axis."""
    columns = len(encoding.names)
    if encoding.by_name and (table := as_table(given, "points", encoding.places)) is not None:
        return encoding(table, "points")
    if encoding.by_name and (columns > 1 or encoding.fields[0].kind != "number"):
        raise ValueError(
            f"This was fitted to a data frame, and needs one with {[*encoding.places]}."
        )
    shape = np.shape(given)
    single = shape == (() if columns == 1 else (columns,))
    points = as_rows(np.reshape(given, (1, -1)) if single else given, "points")
    if points.shape[1] != columns:
        raise ValueError(f"points must have shape (m, {columns}) like the data, not {shape}.")
    require_finite(points, "points")
    return points


def generator(seed: Any) -> np.random.Generator:
    if not isinstance(seed, numbers.Integral) or int(seed) < 0:
        raise ValueError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    return np.random.default_rng(int(seed))
