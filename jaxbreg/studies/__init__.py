"""Simulation studies. It imports any room but `cli`.

A config only builds the arguments of `jb.study`. That makes a `Plan`, runs each `Setting` a block
of replicates at a time, keeps the outcomes in a `Folder` if there is one, and tallies each cell.
"""
