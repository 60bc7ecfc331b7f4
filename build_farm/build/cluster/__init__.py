"""Running jobs on a Dask cluster. `runner` and `dispatch` are the coordinator's side, and `agent` is a worker's."""
