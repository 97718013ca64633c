"""`jb.study`, and the folder that it writes. It imports any room but `cli`."""
