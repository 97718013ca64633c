"""Figures of samples and results. It imports `tables` and all below it."""
