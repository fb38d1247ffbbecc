"""The speech benchmark, and its data."""
