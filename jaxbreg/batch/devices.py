"""The GPU strategy: a wide `vmap` on every local device, in chunks that suit its memory."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial

from jaxbreg.batch.cores import replicates_at, shape_of
from jaxbreg.batch.programs import Pipeline
from jaxbreg.core.numerics.arrays import even_share
from jaxbreg.core.numerics.pytree import PyTree

T = TypeVar("T")

UNKNOWN_MEMORY = 2**30  # bytes, for a device that reports none, as a CPU does
# These shares of a device's memory leave room for a study's estimators to run side by side.
DATA_SHARE, WORK_SHARE = 1 / 32, 1 / 8
WORK_PER_DATA = 32  # a first guess at a replicate's scratch memory


def local_devices() -> list[jax.Device]:
    """This process's devices, or the one that the caller has made JAX's default."""
    chosen = jax.config.values["jax_default_device"]
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def local_sharding() -> NamedSharding:
    """Replicates dealt over the local devices."""
    return NamedSharding(Mesh(np.array(local_devices()), "replicates"), PartitionSpec("replicates"))


def device_memory() -> int:
    return min((d.memory_stats() or {}).get("bytes_limit", UNKNOWN_MEMORY) for d in local_devices())


def replicates_that_fit(data_bytes: int) -> int:
    """How many replicates, each with this much data, all the devices take at once."""
    return max(1, int(DATA_SHARE * device_memory() / max(data_bytes, 1))) * len(local_devices())


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Devices:
    """Workers that each take `groups` × `lanes` replicates, and compute `lanes` at a time."""

    sharding: NamedSharding
    groups: int
    lanes: int

    @classmethod
    def for_replicates(cls, count: int, replicate_bytes: int, shared_bytes: int) -> "Devices":
        sharding = local_sharding()
        each = -(-even_share(count, replicates_that_fit(replicate_bytes)) // sharding.num_devices)
        work_bytes = WORK_PER_DATA * max(replicate_bytes + shared_bytes, 1)
        most = max(1, int(WORK_SHARE * device_memory() / work_bytes))
        lanes = 1 << min(most.bit_length() - 1, (each - 1).bit_length())
        return cls(sharding, -(-each // lanes), lanes)

    def apply(self, stage: Partial, *arguments: PyTree) -> PyTree:
        return jax.shard_map(
            # The inner jit keeps constants inside. As unused inputs they crash jax 0.11's compiler.
            jax.jit(lambda stage, arguments: stage(self, *arguments)),
            mesh=self.sharding.mesh,
            in_specs=(PartitionSpec(), self.sharding.spec),
            out_specs=self.sharding.spec,
            check_vma=False,  # or the gradient at a start that devices share is summed over them
        )(stage, arguments)

    def each(self, fn: Callable[..., T], active: Array, *arguments: PyTree) -> T:
        return lax.map(lambda replicate: fn(*replicate), arguments, batch_size=self.lanes)

    def shapes_of(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda part: shape_of(part, self.sharding), tree)

    def run(
        self, stages: Sequence[Partial], arguments: PyTree, indices: np.ndarray
    ) -> list[PyTree]:
        """The last stage's results for consecutive chunks of these replicates, on the host."""
        size = self.groups * self.lanes * self.sharding.num_devices

        def inputs(chosen: np.ndarray) -> tuple[Array, PyTree]:
            chunk = replicates_at(arguments, np.pad(chosen, (0, size - len(chosen)), "edge"))
            return jax.device_put((np.arange(size) < len(chosen), chunk), self.sharding)

        with jax.set_mesh(None):
            arguments = jax.tree.map(_with_auto_axes, arguments)
            stages = jax.device_put(stages, self.sharding.update(spec=PartitionSpec()))
            like = jax.tree.map(
                lambda part: jax.ShapeDtypeStruct((size, *part.shape[1:]), part.dtype), arguments
            )
            pipeline = Pipeline.compile(self, stages, (np.zeros(size, bool), like))
            # A user's function, or a model's quadrature, can need any amount of room.
            excess = _scratch_bytes(pipeline) / (WORK_SHARE * device_memory())
            if excess > 1 and self.groups * self.lanes > 1:
                shrink = 2 << int(excess).bit_length() - 1
                groups = self.groups if self.lanes >= shrink else self.groups * self.lanes // shrink
                smaller = Devices(self.sharding, max(groups, 1), max(self.lanes // shrink, 1))
                return smaller.run(stages, arguments, indices)
            chunks = (indices[first : first + size] for first in range(0, len(indices), size))
            return [
                replicates_at(jax.device_get(pipeline(*inputs(chosen))), np.arange(len(chosen)))
                for chosen in chunks
            ]


def _with_auto_axes(part: Array | np.ndarray) -> Array | np.ndarray:
    """The array where it lies, but without Explicit axes, along which JAX refuses to gather."""
    sharding = getattr(part, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
        return part
    mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    return jax.device_put(part, NamedSharding(mesh, sharding.spec))


def _scratch_bytes(pipeline: Pipeline) -> int:
    """The memory that the stages' outputs and temporaries take on each device."""
    reports = list(filter(None, (program.memory_analysis() for program in pipeline.programs)))
    outputs = sum(report.output_size_in_bytes for report in reports)
    return outputs + max((report.temp_size_in_bytes for report in reports), default=0)
