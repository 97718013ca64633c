"""Benchmarks, the problems that they and the tests share, and examples. `run.py` runs them."""
