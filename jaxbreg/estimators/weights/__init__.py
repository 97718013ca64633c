"""Importance weights and their balance. It imports the engine, `data` and the ratios."""
