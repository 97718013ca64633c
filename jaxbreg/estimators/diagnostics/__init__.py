"""Eager checks of an estimator, built on its influence function."""
