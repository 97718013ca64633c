"""The paper's estimators, and checks of influence functions. It imports `core` and `batch`."""
