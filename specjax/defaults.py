"""Defaults that the library and the command line share. Importing this does not import JAX."""

K = 3
BATCH_SIZE = 8
MAX_NEW_TOKENS = 128
CHECK_SAMPLED_TOKENS = 2000
PLANNED_ALPHA = 0.75
PLANNED_PROMPT_TOKENS = 512
