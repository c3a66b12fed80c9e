"""The environment of a process in which NumPy only works out references. It is read when NumPy is imported.

Their products are small, so OpenBLAS's threads gain little. But they spin while they wait for each other:
beside any other busy program a check takes ten times as long, and they disturb the timing that follows it.
A process that may time a user's own kernel must keep the user's setting.
"""

ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
