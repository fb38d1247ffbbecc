"""Runs a config on other machines. Their side of it is `scripts/worker`."""
