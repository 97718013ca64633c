"""The kind of device that the program being traced is tuned for."""

import jax

#: Whether the program is a replicate of the GPU strategy, which may run on devices of any kind.
WIDE_BATCH = jax.make_user_context(default_value=False)
#: Whether the program is sure to run on a CPU, which is unknown under a caller's own transform.
FOR_A_CPU = jax.make_user_context(default_value=False)


def exact_precision() -> str:
    """The precision for matrix products that are not rounded to TF32, as a GPU's are by default.

    A CPU's default is exact, and in jax 0.12 it does not vectorise a product of any other.
    """
    return "default" if FOR_A_CPU.value else "highest"


def platform_in_use() -> str:
    """That of JAX's default device, which a caller may have moved off the default backend."""
    chosen = jax.default_device.value
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def on_gpu() -> bool:
    """Whether to trace a few wide kernels, and not loops over rows that fit a core's cache."""
    return WIDE_BATCH.value or platform_in_use() != "cpu"
