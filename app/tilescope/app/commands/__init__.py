"""One module for each command, holding a plain function of the same name.

A command prints its result and returns None, or 1 if a check failed. For bad input it raises InputError.
"""
