"""Trained heads: all that a method of your own needs. See docs/training.md."""

from specjax.drafters.heads.batch import HeadsBatch
from specjax.drafters.heads.borrowed import Borrowed
from specjax.drafters.heads.eagle import EAGLE, EaglePredictor
from specjax.drafters.heads.losses import DraftLogits, LossTotals
from specjax.drafters.heads.medusa import MEDUSA, MedusaPredictor
from specjax.drafters.heads.method import HeadsMethod, PublishedLayout
from specjax.drafters.heads.predictor import (
    HeadsPredictor,
    hidden_after_prefill,
    hidden_after_round,
)
from specjax.models.heads import Heads, HeadsConfig, NormedHeads
from specjax.models.layers import Embedding, Linear, Norm

__all__ = [
    "EAGLE",
    "MEDUSA",
    "Borrowed",
    "DraftLogits",
    "EaglePredictor",
    "Embedding",
    "Heads",
    "HeadsBatch",
    "HeadsConfig",
    "HeadsMethod",
    "HeadsPredictor",
    "Linear",
    "LossTotals",
    "MedusaPredictor",
    "Norm",
    "NormedHeads",
    "PublishedLayout",
    "hidden_after_prefill",
    "hidden_after_round",
]
