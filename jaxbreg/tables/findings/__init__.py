"""Sentences that say how two tables differ. It imports `data`, and starts at `search.py`.

Table 0 is x and table 1 is y, and a `side` is one of those two numbers. Thresholds that name no
published method were chosen on real tables with planted faults.
"""
