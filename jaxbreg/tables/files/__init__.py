"""Reading and writing the files that hold tables. It imports `data` and `tables`."""
