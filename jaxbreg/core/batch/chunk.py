"""One-column replicates and their summaries, laid out for the fast path in arrays of one shape."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxbreg.core.batch import summary
from jaxbreg.core.batch.tiles import MIN_CAPACITY, WIDE, Tiles, buffers, pack, padded_length
from jaxbreg.core.frame import Margins
from jaxbreg.core.sample import Sample

SLOTS = 50  # replicates in a chunk
BLOCK_POINTS = 90_000  # summarised at once, within a core's cache

# One thread, because several that make short NumPy calls spend longer passing the GIL than they
# save. It lasts between calls, because a new one must fault in a heap of its own.
_summariser = ThreadPoolExecutor(1)


class Chunk(NamedTuple):
    points: Array
    weights: Array
    spans: Array  # (slot, summary or data, sample, 3); empty in unused slots
    margins: Sequence[Margins]
    finite: Array  # false in unused slots too

    def tiles(self, spans: Array, width: int) -> list[Tiles]:
        return [Tiles(self.points, self.weights, span, width) for span in spans]


def most_replicates(samples: Sequence[Sample]) -> int:
    return min(SLOTS, _capacity(samples) // _room_needed(samples))


def _room_needed(samples: Sequence[Sample]) -> int:
    """For one replicate's data and summaries, if the summaries keep every point."""
    return sum(2 * padded_length(sample.points.shape[1]) + WIDE for sample in samples)


def _capacity(samples: Sequence[Sample]) -> int:
    return MIN_CAPACITY << (_room_needed(samples) // MIN_CAPACITY).bit_length()


@contextlib.contextmanager
def laid_out(samples: Sequence[Sample]) -> Iterator[Chunk]:
    """The chunk for at most `most_replicates`. Nothing may read it after the block ends."""
    with buffers(_capacity(samples), samples[0].points.dtype) as room:
        blocks = _summariser.submit(np.errstate(all="ignore")(list), _fill(room, samples)).result()
        slots = jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
        yield jax.device_put(Chunk._make((*room, *in_slots(slots))), may_alias=True)


def _fill(room: np.ndarray, samples: Sequence[Sample]) -> Iterator[Any]:
    """Write into `room`, and yield the spans, margins and finiteness of each block in turn."""
    size, used = max(1, BLOCK_POINTS // max(sample.points.shape[1] for sample in samples)), 0
    for first in range(0, len(samples[0].points), size):
        summaries, data, margins, finite = [], [], [], []
        for sample in jax.tree.map(lambda part, at=first: part[at : at + size], samples):
            rows, is_finite = summary.cleaned(sample.points[..., 0], sample.given_weights)
            centre, spread = summary.margins(rows)
            summaries.append(summary.summarise(rows, centre, spread))
            data.append((rows, rows.points.shape[1]))
            margins.append(Margins._make((centre, spread)))
            finite.append(is_finite)
        spans, used = pack(summaries + data, room[0], room[1], used)
        yield spans.reshape(-1, 2, len(samples), 3), margins, np.all(finite, 0)


def in_slots(tree: Any) -> Any:
    def padded(part: np.ndarray) -> np.ndarray:
        return np.concatenate([part, np.zeros((SLOTS - len(part), *part.shape[1:]), part.dtype)])

    return jax.tree.map(padded, tree)
