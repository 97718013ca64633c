"""One-call functions for two data sets. They are eager, and work in float64 on any setting."""
