"""Estimators that are built from fits of the normal models."""
