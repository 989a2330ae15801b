"""The parts of `benchmarks/gpu.py`. To add a step, write a function like those in `comparisons.py`."""
