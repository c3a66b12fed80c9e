"""The only door to C: each function validates its arguments, then calls."""
