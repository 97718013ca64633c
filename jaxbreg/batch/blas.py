"""One thread for BLAS. Our products are small, and its idle threads would spin against XLA's."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_lock, _limit, _callers = threading.Lock(), contextlib.ExitStack(), 0


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """A context or a decorator. The limit is process-wide, so the last caller to leave lifts it."""
    global _callers
    with _lock:
        if not _callers:
            _limit.enter_context(_libraries("scipy.linalg" in sys.modules).limit(limits=1))
        _callers += 1
    try:
        yield
    finally:
        with _lock:
            _callers -= 1
            if not _callers:
                _limit.close()


@functools.cache
def _libraries(with_scipy: bool) -> ThreadpoolController:
    """The BLAS libraries, which are slow to find. JAX loads SciPy's on first using LAPACK."""
    return ThreadpoolController().select(user_api="blas")
