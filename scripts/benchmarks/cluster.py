"""What it costs to spread a study over processes, and over a Dask cluster on this host."""

import tempfile
import time
from functools import partial
from unittest import mock

import jax
import numpy as np

import jaxbreg as jb
from jaxbreg.batch.cores import cores
from jaxbreg.studies import executors
from jaxbreg.studies.layout import Layout, grid_points
from scripts.benchmarks.harness import Target, in_fresh_process, main, timed

FITS_A_SECOND = 10, 1000, 10_000


def draw(key, n):
    x, y = jax.random.normal(key, (2, n, 3))
    return x, y + 0.3


def gap(x, y):
    return y.mean() - x.mean()


def seconds_of(how, replicates):
    """The seconds of a first study of an estimator that does not trace, or of a plain loop."""

    def loop():
        # The data are the study's, because they decide which of the learner's programs compile.
        (point,) = grid_points({"n": 2000})
        seed = jax.random.wrap_key_data(Layout(0, replicates, [], [point]).key(0, point))
        keys = (jax.random.fold_in(seed, index) for index in range(replicates))
        return [jb.l1_distance(*map(np.asarray, draw(key, 2000))).value for key in keys]

    study = partial(jb.study, draw, {"l1": jb.l1_distance}, {"n": 2000}, replicates=replicates)
    return timed(loop if how == "loop" else study)[1]


def processes(replicates=1400, short=100):
    """Studies under the defaults beside plain loops, each in a fresh process with no cache."""
    for count, least in (short, 0.9), (replicates, 0.75 * min(cores(), 2)):
        loop, study = (in_fresh_process(seconds_of, how, count) for how in ("loop", "study"))
        print(f"{count} distances: {loop:.1f} s in a loop, and {study:.1f} s as a study")
        yield Target(f"{count} replicates, times faster on {cores()} cores", loop / study, least)


def blocks():
    """The processor time of the study's own process, which here runs the scheduler too."""
    from distributed import LocalCluster

    def seconds_each(replicates):
        with tempfile.TemporaryDirectory() as out:
            study = partial(jb.study, draw, {"gap": gap}, {"n": 5}, out=out, executor=executor)
            return (
                timed(lambda: study(replicates=replicates), clock=time.process_time)[1] / replicates
            )

    private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 1, "threads_per_worker": 1, "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(**private, **options) as cluster, cluster.get_client() as client:
        executor = client.get_executor()
        seconds_each(10)
        with mock.patch.object(executors, "_block_size", lambda *_: 1):
            block = seconds_each(1000)
        result = seconds_each(500_000)
    # A block's length is a power of 4, so it may take only half the time that is aimed at.
    shortest = executors.BLOCK_SECONDS / 2
    for rate in FITS_A_SECOND:
        workers = 1 / (block / shortest + rate * result)
        print(f"A client feeds {workers:.0f} workers that each give {rate:,} results a second.")
    yield Target("milliseconds a block", 1e3 * block, most=25)
    yield Target("microseconds a result", 1e6 * result, most=50)


if __name__ == "__main__":
    main(processes, blocks)
