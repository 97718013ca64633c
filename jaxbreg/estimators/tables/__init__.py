"""Data frames, and how their columns become numbers."""
