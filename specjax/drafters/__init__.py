"""Ways to propose tokens, one module each."""

from specjax.drafters.model import ModelDrafter

__all__ = ["ModelDrafter"]
