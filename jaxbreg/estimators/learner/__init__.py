"""The default model, which chooses its own terms. It imports the engine and `data`."""
