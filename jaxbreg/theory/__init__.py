"""The paper's estimators and theorems, and common laws. It imports `core` and `batch`."""
