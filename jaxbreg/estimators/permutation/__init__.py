"""The two-sample test's units, models and statistic."""
