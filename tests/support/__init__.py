"""The harness and factories that the tests and the benchmarks share."""
