"""The parts of tests/benchmarks/kernels.py."""
