"""Where an approximation holds: grids, tolerance regions and audits."""
