"""Passes over the rows: shared summaries, threads, exact quantiles and hashing."""
