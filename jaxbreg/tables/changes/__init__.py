"""Change points of a series. It imports the engine, `data` and `estimators`."""
