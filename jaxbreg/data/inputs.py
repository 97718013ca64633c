"""What users pass in, checked and in float64."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbreg.core.sample import Sample, as_sample
from jaxbreg.core.thinning import random_stream
from jaxbreg.data import rounding
from jaxbreg.data.frames.encoding import Encoding, origin_of
from jaxbreg.data.frames.table import LONG, Column, Table, as_table
from jaxbreg.data.groups import group_codes, recode
from jaxbreg.data.rows import Data, effective_size, repeats
from jaxbreg.data.scaling import SMALLEST_SPREAD, Scaling


class Inputs(NamedTuple):
    """Samples with the same columns, in which values that differ only by rounding are equal."""

    samples: list[Data]
    encoding: Encoding
    counted: list[np.ndarray]  # Each sample has a mask of its given rows of positive weight.
    precisions: list[np.dtype]  # Each column has the narrowest float type of any sample.

    @classmethod
    def of(
        cls,
        given: Mapping[str, object],
        columns: Sequence[str] | None,
        *,
        in_order: bool = False,
        groups: object = None,
        reconcile: bool = True,
    ) -> "Inputs":
        """From arrays, tables or `Sample`s, by the names that messages call them.

        A table's columns are sorted by name, so that their order cannot matter. Settings for each
        column need `in_order`, which keeps the order of `columns`, or else of the first table.
        `groups` is each sample's labels, or the name of a column of them, which is not compared.
        Without `reconcile`, which sorts each column, values that differ by rounding stay apart,
        and the points may be the caller's own array.
        """
        label = str(groups) if np.isscalar(groups) else None
        rows, encoding = encoded(given, columns, in_order, label)
        arrays = {name: _as_rows(points, name) for name, points in rows.items()}
        weighted = (_weighted(arrays[n], given[n], n, copy=reconcile) for n in given)
        samples, counted = zip(*weighted, strict=True)
        (first, width), *others = ((name, array.shape[1]) for name, array in arrays.items())
        for name, other in others:
            if other != width:
                raise ValueError(
                    f"{first} has {width} columns but {name} has {other}. Rows are observations, "
                    "and both need the same columns."
                )
        encoding = encoding or _array_encoding(given, samples, counted)
        precisions = [rounding.FLOAT64] * width
        if reconcile:
            precisions = _reconcile(samples, encoding, [*map(_float_type, arrays.values())])
            _require_resolved(samples, encoding.names)
        samples = tuple(s._replace(categorical=_categorical(encoding)) for s in samples)
        if groups is not None:
            codes = group_codes(given, groups, list(counted))
            samples = tuple(map(_grouped, samples, codes, given))
        if len(samples) == 2:
            encoding = recode(samples[0], samples[1], encoding)
        return cls(list(samples), encoding, list(counted), precisions)

    def by_given_row(self, side: int, values: np.ndarray, fill: float) -> np.ndarray:
        """A value for each row of a sample, with `fill` put in for the given rows of weight 0."""
        every = np.full(len(self.counted[side]), fill)
        every[self.counted[side]] = values
        return every

    def ties(self) -> list[np.ndarray]:
        """Each column's repeated values, for `new_points`."""
        expanded = [sample.expanded().points for sample in self.samples]
        ties = [np.empty(0)] * len(self.precisions)
        for j, *_ in _numeric_places(self.encoding):
            column = np.concatenate([points[:, j] for points in expanded])
            ties[j] = rounding.tied_values(column, self.precisions[j])
        return ties


def checked_pair(
    x: object,
    y: object,
    columns: Sequence[str] | None,
    *,
    in_order: bool = False,
    groups: object = None,
) -> tuple[Data, Data, Encoding]:
    given = {"x": x, "y": y}
    (first, second), encoding, *_ = Inputs.of(given, columns, in_order=in_order, groups=groups)
    return first, second, encoding


def checked_one(
    x: Any, weights: Any, columns: Sequence[str] | None, reconcile: bool = True
) -> tuple[Data, Encoding]:
    if weights is not None and isinstance(x, Sample):
        raise ValueError("A Sample brings its own weights. Give those or weights=, not both.")
    given = x if weights is None else Sample(x, weights)
    (sample,), encoding, *_ = Inputs.of({"x": given}, columns, in_order=True, reconcile=reconcile)
    return sample, encoding


def encoded(
    given: Mapping[str, object],
    columns: Sequence[str] | None,
    in_order: bool = False,
    label: str | None = None,
) -> tuple[dict[str, object], Encoding | None]:
    """Each sample's points, with tables turned into arrays, and the tables' encoding."""
    if columns is not None:
        columns = list(map(str, [columns] if np.isscalar(columns) else columns))
    samples = {name: _points(sample) for name, sample in given.items()}
    tables = {
        name: table
        for name, points in samples.items()
        if (table := as_table(points, name, columns)) is not None
    }
    if label is not None:
        if label in (columns or ()):
            raise ValueError(f"Column {label!r} labels the groups, so columns= cannot choose it.")
        tables = {n: Table({c: t[c] for c in t if c != label}) for n, t in tables.items()}
    if not tables and columns is None:
        return samples, None
    if tables and all(list(table) == ["value"] for table in tables.values()):
        # A lone column of categories or durations may be compared with one of plain numbers.
        tables = {n: tables.get(n) or _lone_column(given, n) for n, given in samples.items()}
    if len(tables) < len(samples):
        array = next(name for name in samples if name not in tables)
        raise ValueError(f"{array} is not a data frame, so its columns cannot be matched by name.")
    observed = dict(tables)
    for name, table in tables.items():
        if isinstance(given[name], Sample) and table.rows:
            weights, size = _weights_and_size(given[name], table.rows, name)
            # Kinds, categories and identifiers are decided on the raw rows of a table of counts.
            counts = weights > 0 if size is None else repeats(weights, size, len(table))
            rows = np.arange(table.rows)
            observed[name] = table.take(np.repeat(rows, counts))
            # A row of weight 0 may hold anything, so a real row takes its place.
            tables[name] = table.take(np.where(weights > 0, rows, weights.argmax()))
    weighted = any(isinstance(s, Sample) and s.given_weights is not None for s in given.values())
    encoding = Encoding.of(observed, columns, weighted)
    if in_order:
        order = list(columns or next(iter(tables.values())))
        fields = sorted(encoding.fields, key=lambda field: order.index(field.name))
        encoding = dataclasses.replace(encoding, fields=fields)
    return {name: encoding(table, name) for name, table in tables.items()}, encoding


def _reconcile(
    samples: Sequence[Data], encoding: Encoding, dtypes: Sequence[np.dtype]
) -> list[np.dtype]:
    """Makes values that differ only by rounding equal, in place. Gives each column's precision."""
    precisions = [rounding.FLOAT64] * len(encoding.names)
    for field, (j, *flag) in zip(encoding.fields, encoding.places.values(), strict=True):
        if field.kind == "text":
            continue
        present = [_present(sample.points, j, flag) for sample in samples]
        precisions[j] = rounding.shared_precision(present, dtypes)
        cells = [sample.points[:, j] for sample in samples]
        if field.is_time:
            joined = rounding.reconciled_times(cells, field.origin)
        else:
            joined = rounding.reconciled(cells, precisions[j])
        for sample, column in zip(samples, joined, strict=True):
            sample.points[:, j] = column
    return precisions


def _require_resolved(samples: Sequence[Data], names: Sequence[str]) -> None:
    for j, name in enumerate(names):
        column = np.concatenate([sample.points[:, j] for sample in samples])
        # Only numbers this small can have subnormal gaps between them.
        if column[np.abs(column) < SMALLEST_SPREAD**0.5].any():
            (spread,) = Scaling.of(column[:, None], np.ones(len(column))).spread
            if 0 < spread < SMALLEST_SPREAD:
                raise ValueError(
                    f"Most values of {name} differ by less than {SMALLEST_SPREAD:g}, where float64 "
                    "loses digits. Multiply the column by a large number, or take its logarithm."
                )


def _array_encoding(
    given: Mapping[str, object], samples: Sequence[Data], counted: Sequence[np.ndarray]
) -> Encoding:
    """A column of long integers is measured from an origin. Its points are changed in place."""
    encoding = Encoding.of_array(samples[0].points.shape[1])
    if all(sample.points.min() > -LONG and sample.points.max() < LONG for sample in samples):
        return encoding
    rows = [_in_full(_points(s))[kept] for s, kept in zip(given.values(), counted, strict=True)]
    fields = []
    for j, field in enumerate(encoding.fields):
        columns = [Column.of_numbers(cells.reshape(len(cells), -1)[:, j]) for cells in rows]
        fields.append(dataclasses.replace(field, origin=origin_of(field.name, columns)))
        for sample, column in zip(samples, columns, strict=True):
            if fields[j].origin:
                sample.points[:, j] = column.minus(fields[j].origin)
    return dataclasses.replace(encoding, fields=fields)


def _in_full(given: object) -> np.ndarray:
    """NumPy would round a list's long integers if it also held a float."""
    if not isinstance(given, list | tuple):
        return np.asarray(given)
    return np.frompyfunc(lambda cell: np.asarray(cell).item(), 1, 1)(np.array(given, object))


def _categorical(encoding: Encoding) -> tuple[bool, ...]:
    """Words have their codes in a field's last column, which among numbers is the flag."""
    flags = [name == f.names[-1] and bool(f.codes) for f in encoding.fields for name in f.names]
    return tuple(flags) if any(flags) else ()


def _grouped(sample: Data, codes: np.ndarray, name: str) -> Data:
    if sample.are_counts:
        raise ValueError(
            f"{name} is a table of counts, whose observations are independent, so it cannot have "
            "groups. Repeat each row by its count."
        )
    return sample._replace(groups=codes)


def _points(given: object) -> Any:
    return given.given_points if isinstance(given, Sample) else given


def _lone_column(given: object, name: str) -> Table:
    if (rows := _as_rows(given, name)).shape[1] != 1:
        raise ValueError(f"{name} has {rows.shape[1]} columns, but the other sample has 1.")
    return Table(value=Column.of_numbers(_in_full(given).reshape(len(rows))))


def _numeric_places(encoding: Encoding) -> list[list[int]]:
    places = encoding.places
    return [places[field.name] for field in encoding.fields if field.kind != "text"]


def _present(points: np.ndarray, column: int, flag: list[int]) -> np.ndarray:
    """A column without the values that were filled in for missing cells."""
    return points[points[:, flag[0]] == 0, column] if flag else points[:, column]


def _float_type(array: np.ndarray) -> np.dtype:
    narrow = (
        jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < rounding.FLOAT64.itemsize
    )
    return array.dtype if narrow else rounding.FLOAT64


def _require_concrete(given: object, name: str) -> None:
    if isinstance(given, jax.core.Tracer):
        raise TypeError(
            f"{name} is traced, but the estimators cannot run under jit, vmap or grad. Call them "
            "outside, or use jb.fit, jb.kernel_fit or jb.l1_loss, which can."
        )


def _as_rows(given: object, name: str) -> np.ndarray:
    """Shape (n, d), in the dtype that it came in."""
    try:
        points = as_sample(given).points
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} is not an array of numbers: {error}") from None
    _require_concrete(points, name)
    if points.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (n,) or (n, d), not {points.shape}.")
    return np.asarray(points)[:, None] if points.ndim == 1 else np.asarray(points)


def _weighted(points: np.ndarray, given: object, name: str, copy: bool) -> tuple[Data, np.ndarray]:
    """The rows of positive weight in float64, and which those are."""
    weights, size = _weights_and_size(given, len(points), name)
    counted = weights > 0
    _require_finite(points, name, counted)
    points = np.array(points if counted.all() else points[counted], float, copy=copy or None)
    if not points.size or (len(points) < 2 and (size is None or size < 2)):
        raise ValueError(
            f"{name} {'has one row' if points.size else 'is empty'}. It needs at least 2 rows, "
            "as an array of shape (n,) or (n, d)."
        )
    weights = weights if len(points) == len(weights) else weights[counted]
    return Data(points, weights, size or effective_size(weights)), counted


def _weights_and_size(given: object, n: int, name: str) -> tuple[np.ndarray, float | None]:
    """Weights (n,) that sum to 1, and the size if the user gave one."""
    if not isinstance(given, Sample):
        return _normalised(None, n, name), None
    size = given.given_size
    _require_concrete(size, f"The size of {name}")
    if size is not None and not 0 < (size := float(size)) < np.inf:
        raise ValueError(f"The size of {name} is a number of observations, and cannot be {size}.")
    return _normalised(given.given_weights, n, name), size


def _normalised(given: object, n: int, name: str) -> np.ndarray:
    if given is None:
        return np.full(n, 1 / max(n, 1))
    _require_concrete(given, f"A weight of {name}")
    weights = np.asarray(given, float)
    if weights.shape != (n,):
        raise ValueError(f"{name} needs one weight a row, shape {(n,)}, not {weights.shape}.")
    if not (is_valid := (weights >= 0) & (weights < np.inf)).all():
        row = is_valid.argmin()
        raise ValueError(
            f"{name} has the weight {weights[row]} in row {row}. Weights must be finite, and "
            "cannot be negative."
        )
    if not weights.any():
        raise ValueError(f"{name} is empty: it has no row of positive weight.")
    weights = weights / weights.max()
    return weights / weights.sum()


def _require_finite(points: np.ndarray, name: str, counted: np.ndarray | None = None) -> None:
    is_bad = ~np.isfinite(points)
    if counted is not None and is_bad.any():
        is_bad &= counted[:, None]
    if is_bad.any():
        row, column = np.argwhere(is_bad)[0]
        value = "NaN" if np.isnan(points[row, column]) else points[row, column]
        raise ValueError(
            f"{name} holds {value} in row {row}, column {column} (counting from 0). "
            "Every value must be finite."
        )


def new_points(given: Any, encoding: Encoding, ties: Sequence[np.ndarray] = ()) -> Any:
    """Points (m, d) to evaluate a fit at. One point may be given without its first axis.

    A value that is one of its column's `ties` but for rounding is replaced by it. Of traced
    points only the shape is checked.
    """
    rows = _new_rows(_points(given), encoding)
    if isinstance(rows, jax.core.Tracer):
        return rows
    points = np.array(rows, float)
    for j, *flag in _numeric_places(encoding) if ties else ():
        if len(ties[j]):
            dtype = rounding.precision(_present(points, j, flag), _float_type(rows))
            points[:, j] = rounding.snapped(points[:, j], dtype, ties[j])
    return points


def _new_rows(given: Any, encoding: Encoding) -> Any:
    columns = len(encoding.names)
    if traced := _holds_tracers(given):
        given = jnp.asarray(given)
    elif encoding.by_name and (table := as_table(given, "points", encoding.places)) is not None:
        return encoding(table, "points")
    if encoding.by_name and (columns > 1 or encoding.fields[0].kind != "number"):
        raise ValueError(
            f"This was fitted to a data frame, and needs one with {[*encoding.places]}."
        )
    shape = np.shape(given)
    single = shape == (() if columns == 1 else (columns,))
    if traced:
        if any(field.origin for field in encoding.fields):
            raise TypeError(
                "This was fitted to integers past 2**53, whose last digits a traced array would "
                "lose. Call it outside jit, vmap and grad, or subtract an offset before fitting."
            )
        points = given.reshape(1, -1) if single else given[:, None] if len(shape) == 1 else given
        is_float = jnp.issubdtype(points.dtype, jnp.floating)
        points = points.astype(jnp.promote_types(points.dtype, "float32") if is_float else float)
    else:
        points = _as_rows(np.reshape(given, (1, -1)) if single else given, "points")
    if points.shape[1:] != (columns,):
        raise ValueError(f"points must have shape (m, {columns}) like the data, not {shape}.")
    if not traced:
        _require_finite(points, "points")
    if any(origins := [field.origin for field in encoding.fields]):
        cells = map(Column.of_numbers, _in_full(given).reshape(points.shape).T)
        return np.column_stack([c.minus(origin) for c, origin in zip(cells, origins, strict=True)])
    return points


def _holds_tracers(given: object) -> bool:
    """Whether it is a traced array, or nested lists with traced numbers in them."""
    if isinstance(given, list | tuple):
        return any(map(_holds_tracers, given))
    return isinstance(given, jax.core.Tracer)


def whole_number(value: Any, name: str, least: int, most: float = np.inf) -> int:
    """A setting as a Python int, from any kind of integer."""
    try:
        if least <= (number := operator.index(value)) <= most:
            return number
    except TypeError:
        pass
    limits = f"from {least} to {most}" if most < np.inf else f"of at least {least}"
    raise ValueError(f"{name} must be a whole number {limits}, not {value!r}.")


def generator(seed: int) -> np.random.Generator:
    return random_stream(whole_number(seed, "seed", 0))
