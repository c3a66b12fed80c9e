"""A case holds the data of one kind of experiment, and works out what the kernels must return for it."""
