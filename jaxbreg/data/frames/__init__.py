"""From the data frame of any library to columns of numbers. It imports `core` and `data`."""
