"""Batches of one-column samples on a CPU, solved on summaries and confirmed on the data."""
