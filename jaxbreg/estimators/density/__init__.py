"""Densities of one sample. It imports the engine and `data`."""
