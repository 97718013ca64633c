"""Simulation studies. It imports any room but `cli`.

`jb.study` and a config each build a `Plan`. `stream.run_study` runs it a `Block` of replicates at
a time, keeps the outcomes in a `Folder` if there is one, and returns a `Tally` of each cell.
"""
