"""Simulated environments for the benchmarks: Gymnasium ones for `etude demo --env`, and the tabletop robot."""
