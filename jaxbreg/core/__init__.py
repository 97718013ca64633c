"""Samples, scores, models, solvers and `fit`. It imports no other room.

Everything here is pure: it works under any transform, in the dtype of its input.
"""
