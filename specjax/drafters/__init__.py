"""Ways to propose tokens, one module each."""

from specjax.drafters.model import ModelDrafter
from specjax.drafters.ngram import NGram, fit_ngram

__all__ = ["ModelDrafter", "NGram", "fit_ngram"]
