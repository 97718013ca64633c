"""Fitted functions in files. It imports `estimators` and all below it."""
