"""Defaults that the library and the command line share. Importing this does not import JAX."""

K = 3
LOOKUP_K = 10
TREE_DEPTH = 4
RECYCLE_TREE = 11
RECYCLE_DEPTH = 6
# How often the child of each rank is the accepted one; docs/methods.md says how they were measured.
TREE_RATES = (0.7, 0.11, 0.045, 0.025, 0.016, 0.012, 0.009, 0.007)
RECYCLE_RATES = (0.33, 0.1, 0.055, 0.035, 0.025, 0.02, 0.015, 0.012)
BATCH_SIZE = 8
MAX_NEW_TOKENS = 128
CHECK_SAMPLED_TOKENS = 2000
PLANNED_ALPHA = 0.75
PLANNED_PROMPT_TOKENS = 512
