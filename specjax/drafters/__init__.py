"""The drafting methods, with one module for each.

Chains and trees are drafted from a `Predictor`: a smaller model, trained heads, or the target with
layers skipped.
"""

from specjax.drafters.auto import AutoDrafter
from specjax.drafters.block_tree import BlockTreeDrafter
from specjax.drafters.chain import ChainDrafter
from specjax.drafters.dynamic_tree import DynamicTreeDrafter
from specjax.drafters.fallback import FallbackDrafter
from specjax.drafters.fixed_tree import FixedTreeDrafter
from specjax.drafters.heads import Borrowed, EaglePredictor, MedusaPredictor
from specjax.drafters.lookup import LookupDrafter
from specjax.drafters.model import ModelPredictor
from specjax.drafters.ngram import NGram, fit_ngram
from specjax.drafters.pard import PardPredictor
from specjax.drafters.predictor import Predictor
from specjax.drafters.quantized_self import SelfPredictor
from specjax.drafters.recycle import RecycleDrafter
from specjax.drafters.skip import SkipPredictor, parse_skipped
from specjax.drafters.skip_search import search_skipped
from specjax.drafters.suffix import SuffixDrafter
from specjax.drafters.tree_shape import TreeShape, best_tree
from specjax.drafters.trimmed import Trimmed, frequent_tokens
from specjax.drafters.vocabularies import Intersection, SharedIds

__all__ = [
    "AutoDrafter",
    "BlockTreeDrafter",
    "Borrowed",
    "ChainDrafter",
    "DynamicTreeDrafter",
    "EaglePredictor",
    "FallbackDrafter",
    "FixedTreeDrafter",
    "Intersection",
    "LookupDrafter",
    "MedusaPredictor",
    "ModelPredictor",
    "NGram",
    "PardPredictor",
    "Predictor",
    "RecycleDrafter",
    "SelfPredictor",
    "SharedIds",
    "SkipPredictor",
    "SuffixDrafter",
    "TreeShape",
    "Trimmed",
    "best_tree",
    "fit_ngram",
    "frequent_tokens",
    "parse_skipped",
    "search_skipped",
]
