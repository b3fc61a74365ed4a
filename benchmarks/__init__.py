"""Measurements that are too slow or too noisy for the tests. Run each with `python -m benchmarks.NAME`."""
