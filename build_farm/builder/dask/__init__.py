"""Runs jobs on a Dask cluster. `cluster` and `dispatcher` are the coordinator's side; `agent` is a worker's."""
