"""The faults, by the part of a kernel in which they lie."""
