"""Random models of one's own, compiled as users compile them."""

import os
import subprocess
import sys

import pytest
import random_models
from helpers import approx

import jaxbreg as jb


def test_every_score_is_tried():
    public = (getattr(jb, name) for name in jb.__all__)
    scores = {one for one in public if isinstance(one, type) and issubclass(one, jb.Score)}
    assert {type(score) for _, score in random_models.METHODS} == scores - {jb.Score}


@pytest.mark.slow
def test_no_model_aborts_the_process():
    """A new process has none of the tests' compiler settings, and can abort alone."""
    stock = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, random_models.__file__, "0"]
    run = subprocess.run(command, env=stock, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    lines = run.stdout.splitlines()
    assert len(lines) == len(random_models.METHODS)
    for line in lines:
        *_, status, shift = line.split()
        assert status == "CONVERGED", line
        assert float(shift) == approx(random_models.SHIFT, abs=0.25), line
