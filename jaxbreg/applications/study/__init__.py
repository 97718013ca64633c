"""Simulation studies of L1 estimators."""
