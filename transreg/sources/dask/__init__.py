"""Dask frames. `source` plans a pass, `tasks` runs and merges it, and `partitions` is the work on each worker."""
