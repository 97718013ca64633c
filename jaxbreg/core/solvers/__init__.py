"""Solvers, which share one stopping rule."""
