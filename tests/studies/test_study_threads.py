"""Estimators that do not trace use every core, and give the results of a plain loop."""

import random
import threading
import time
from types import ModuleType

import jax
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import jaxbreg as jb
from jaxbreg.studies import calls

REPLICATES = 30


def draw(key):
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    # Samples of unequal lengths are never traced, which would be one more call.
    return rng.normal(size=(2, rng.integers(20, 40)))


def pause():
    """Let another thread in."""
    time.sleep(0.004)


def estimates(estimator):
    result = jb.study(draw, {"a": estimator}, replicates=REPLICATES)
    return [row["estimate"] for row in result.replicates]


@pytest.fixture(scope="module")
def data():
    samples = []
    estimates(lambda *pair: samples.append(pair) or 0)
    assert len(samples) == REPLICATES
    return samples


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(calls, "cores", lambda: 3)
    monkeypatch.setattr("jaxbreg.batch.cores.cores", lambda: 3)


def test_an_estimator_without_state_runs_in_threads(data):
    model, doubled = LinearRegression().fit([[0], [1]], [0, 1]), jax.jit(lambda value: 2 * value)
    first = data[0][0][0]

    def gap(x, y):
        return model.predict(x[:1, None])[0] - float(doubled(y[0]))

    def in_thread(x, y):
        pause()
        # A replicate that is run twice must come out alike, and the first runs alone too.
        return x[0] == first or threading.current_thread() is not threading.main_thread()

    result = jb.study(draw, {"gap": gap, "in thread": in_thread}, replicates=REPLICATES)
    expected = [gap(*pair) for pair in data] + REPLICATES * [1]
    assert [row["estimate"] for row in result.replicates] == expected


def numpy_random():
    return lambda x, y: pause() or np.random.choice(x)  # noqa: NPY002


def python_random():
    return lambda x, y: pause() or random.choice(x)


def seeded_in_the_call():
    def estimator(x, y):
        np.random.seed(0)  # noqa: NPY002
        pause()
        return x[0] + np.random.normal()  # noqa: NPY002

    estimator([0], [0])  # Every later call leaves the state as this one does.
    return estimator


def own_generator():
    rng = np.random.default_rng(0)
    return lambda x, y: pause() or rng.choice(x)


def generator_in_a_module():
    helpers = ModuleType("helpers")
    helpers.rng = np.random.default_rng(0)
    return lambda x, y: pause() or helpers.rng.choice(x)


def shared_model():
    model = LinearRegression()
    return lambda x, y: (model.fit(x[:, None], y), pause(), model.intercept_)[-1]


def class_variable():
    class Estimator:
        last = None

        def __call__(self, x, y):
            Estimator.last = x[0]
            pause()
            return Estimator.last

    return Estimator()


def restored_after_the_call():
    stack = []
    return lambda x, y: (stack.append(x[0]), pause(), stack[-1], pause(), stack.pop())[2]


def random_on_a_rare_branch():
    return lambda x, y: pause() or (np.random.normal() if x[0] > 1 else x[0])  # noqa: NPY002


@pytest.mark.parametrize(
    "make",
    [
        *(numpy_random, python_random, seeded_in_the_call, random_on_a_rare_branch),
        *(own_generator, generator_in_a_module),
        *(shared_model, class_variable, restored_after_the_call),
    ],
)
def test_an_estimator_with_state_gives_the_results_of_a_loop(make, data):
    def fresh():
        np.random.seed(1)  # noqa: NPY002
        random.seed(1)
        return make()

    assert data[0][0][0] < 1 < max(x[0] for x, _ in data)
    estimator = fresh()
    expected = [estimator(*pair) for pair in data]
    assert estimates(fresh()) == expected


def test_an_estimator_that_holds_a_lock_stays_on_one_thread():
    lock = threading.Lock()

    def on_main_thread(x, y):
        with lock:
            pause()
            return threading.current_thread() is threading.main_thread()

    assert estimates(on_main_thread) == REPLICATES * [1]


def test_state_that_shows_only_later_is_reported(data):
    rng, late = np.random.default_rng(0), data[20][0][0]
    with pytest.warns(RuntimeWarning, match="keep state only after"):
        estimates(lambda x, y: pause() or (rng.normal() if x[0] == late else x[0]))


@pytest.mark.slow
def test_distances_in_threads_are_those_of_a_loop(data, monkeypatch):
    rounds, map_in_threads = [], calls.map_in_threads
    monkeypatch.setattr(
        calls, "map_in_threads", lambda fn, items: rounds.append(items) or map_in_threads(fn, items)
    )
    assert estimates(jb.l1_distance) == [jb.l1_distance(*pair).value for pair in data]
    assert rounds[-1].stop == REPLICATES
