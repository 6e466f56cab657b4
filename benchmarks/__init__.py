"""Measurements of Etude. Run each alone on an idle machine, as `python -m benchmarks.NAME`."""
