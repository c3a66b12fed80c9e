"""Tiling, decided once: C executes a plan, the simulator prices it and the views draw it."""
