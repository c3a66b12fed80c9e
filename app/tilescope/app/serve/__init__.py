"""The Serve page: a trace on a simulated server, or a real model on the kernels."""
