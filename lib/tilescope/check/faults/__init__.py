"""Faults from public bug reports. Each replaces one step of the walk; none lives in the C kernels."""
