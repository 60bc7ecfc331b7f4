"""Where a store keeps its files: one back end for each URL scheme."""
