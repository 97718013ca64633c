"""Checked, weighted rows on the host, in NumPy. It imports `core`, and knows no estimator."""
