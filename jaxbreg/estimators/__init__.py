"""Distances, ratios, weights, densities and the test. It imports the engine and `data`."""
