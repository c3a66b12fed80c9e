"""The values that describe an experiment. Nothing here computes or allocates a tensor."""
