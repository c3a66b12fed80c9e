"""One scheduler, driven by the simulator over a trace or by a real model on the kernels."""
