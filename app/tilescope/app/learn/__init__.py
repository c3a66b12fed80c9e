"""The Learn page: the course, the museum of faults, and "diagnose my kernel"."""
