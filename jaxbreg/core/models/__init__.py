"""Models of a density difference, a density ratio or a single density."""
