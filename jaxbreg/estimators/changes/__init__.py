"""The search for change points, in NumPy. Rows run along the last axis of every array here."""
