"""The classic kernel methods and telescoping. It imports the engine, `data` and the learner."""
