"""The errors that specjax raises on purpose."""


class InputError(ValueError):
    """Something the caller gave is unusable. The message names the value and the remedy."""
