"""The two-sample test. It imports the engine and `data`."""
