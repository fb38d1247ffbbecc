"""Config in, results out: `python -m experiments.run`."""
