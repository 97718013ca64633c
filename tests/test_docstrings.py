"""The examples in the public docstrings run and print what they show."""

import doctest

import jax
import numpy as np
import optax
import pytest

import jaxbreg as jb

# Base classes and results, which the functions that return them show.
TYPES = {
    "Model",
    "Positive",
    "Signed",
    "Target",
    "Score",
    "Bootstrap",
    "DensityDifference",
    "DensityRatio",
    "Distance",
    "KDE",
    "PenalisedDensity",
    "TwoSampleTest",
    "Weights",
    "Comparison",
    "Study",
    "Sweep",
    "Influence",
    "InfluenceCheck",
    "RobustFit",
    "Sensitivity",
    "Uncertainty",
}


@pytest.mark.parametrize("name", sorted(set(jb.__all__) - TYPES))
def test_example(name, pair):
    names = {"jax": jax, "jb": jb, "np": np, "optax": optax, "x": pair[0], "y": pair[1]}
    example = doctest.DocTestParser().get_doctest(getattr(jb, name).__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
