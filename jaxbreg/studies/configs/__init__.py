"""Studies that are written in TOML. It imports any room but `cli`."""
