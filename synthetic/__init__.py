"""Made-up weights, models and files, for the tests and the benchmarks."""
