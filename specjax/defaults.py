"""Defaults that the library and the command line share. Importing this does not import JAX."""

# Draft lengths, and a tree's size and depth, when K is fixed and none is given.
K = 3
LOOKUP_K = 10
SUFFIX_K = 16
PARD_K = 8  # As its models are trained.
TREE_DEPTH = 4
RECYCLE_TREE = 11
RECYCLE_DEPTH = 6
# How often a node's first, second, ... child is assumed to be the accepted one.
# `acceptance_by_rank` measures the real rates.
TREE_RATES = (0.7, 0.11, 0.045, 0.025, 0.016, 0.012, 0.009, 0.007)
RECYCLE_RATES = (0.45, 0.09, 0.045, 0.03, 0.02, 0.015, 0.012, 0.01)
# The longest draft under k auto. Only the native kernels spend no time on a short draft's padding.
AUTO_K, NATIVE_AUTO_K = 4, 8
# Under k auto, the most tokens that one round verifies, over all rows of a batch.
AUTO_PLACES, CPU_AUTO_PLACES = 256, 24
BATCH_SIZE = 8
SERVER_BATCH_SIZE = 16
SWEEP_BATCH_SIZE = 25
PREFIX_CACHE_MB = 1024
MAX_NEW_TOKENS = 128
TIMED_TOKENS = 64
TUNE_MINUTES = 5.0
CHECK_SAMPLED_TOKENS = 2000
TRAINING_BATCH_SIZE = 16
TOP_LOGITS = 64
HELD_OUT = 64
PLANNED_ALPHA = 0.75
PLANNED_PROMPT_TOKENS = 512
