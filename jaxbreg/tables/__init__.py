"""Descriptions of how tables and series differ. It imports `estimators` and all below it."""
