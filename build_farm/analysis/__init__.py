"""Pure algorithms over model values: diffs, rebuild causes, variant counts, limits and occupancy."""
