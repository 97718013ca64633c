"""Telling a lack of memory, which is the machine's fault, from a fault of the code."""

import jax


def raise_if_out_of_memory(error: BaseException) -> None:
    """Raise `MemoryError` if the host or a device ran out, also where another error wraps that."""
    if isinstance(error, MemoryError):
        raise error
    # XLA gives only a status in its message, and some calls pass that on as a ValueError.
    is_xla = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    if is_xla and any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")):
        raise MemoryError(str(error)) from error
    if error.__cause__ is not None:
        raise_if_out_of_memory(error.__cause__)
