"""Sentences that say how two tables differ. It imports `data`."""
