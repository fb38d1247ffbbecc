"""Every method, as the options that select it. A draft model is the target's first layer."""

import dataclasses

import numpy as np
from flax import nnx

from specjax.checkpoints import load_model
from specjax.core.verifiers import VERIFIERS
from specjax.drafters import ChainDrafter, Intersection, ModelPredictor, fit_ngram
from specjax.factory.draft_config import DraftConfig
from specjax.kernels.layouts import is_packed
from specjax.kernels.quantization import quantized
from specjax.models.layers import Linear
from specjax.testing import BATCH_SIZE, Contract, tiny_checkpoint
from specjax.training import Recipe
from specjax.training.starts import initial_checkpoint


def by_options(draft, **options):
    model = in_int4 if draft == "self" else lambda target: target.first_layers(1)
    return lambda target: DraftConfig(draft, **options).drafter(target, model=model(target))


def in_int4(target):
    model = nnx.clone(target)
    for _, layer in list(nnx.iter_graph(model)):
        if isinstance(layer, Linear) and not is_packed(weight := layer.weight.get_value()):
            layer.weight.set_value(quantized(weight, "int4"))
    return model.without_encoder()


def automatic(make):
    """With costs at which drafts come and go; measured ones would rule out a tiny model's."""

    def priced(target):
        drafter = make(target)
        costs = np.tile(1 + 0.2 * np.arange(drafter.size + 1), (2, 1))
        return drafter.replace(costs=costs, places=(3 + target.straight_line) * BATCH_SIZE)

    return priced


def other_tokenizer(target):
    """The draft spells the target's "ab" as two tokens, cannot spell "?", and has a "c" too."""
    ours, theirs = dict(enumerate(["a", "b", "ab", "?"])), dict(enumerate(["c", "b", "a"]))
    vocabulary = Intersection.of(ours, theirs, target.vocab_size, start=[3])
    return ChainDrafter(ModelPredictor(target.first_layers(1), vocabulary, 3), 3)


def bigram(target):
    start = 0 if target.is_encoder_decoder else None
    return ChainDrafter.of(fit_ngram([[0, 1, 2, 3, 1, 1, 2]], 4, 2, start), 2, target.vocab_size)


def with_heads(method, built=None, **options):
    def make(target):
        opened = dataclasses.replace(tiny_checkpoint("llama"), config=target.config)
        start = initial_checkpoint(
            Recipe(method=method, k=3, draft_vocab=3), opened, None, 1, built
        )
        heads = load_model(
            start,
            "float32",
            target.backend.name if target.straight_line else "auto",
            target.partitioning,
        )
        return DraftConfig("heads", **options).drafter(target, model=heads)

    return make


def with_masks(draft="model", **options):
    def make(target):
        model = target.first_layers(1)
        model.config = dataclasses.replace(model.config, mask_token=3)
        return DraftConfig(draft, **options).drafter(target, model=model)

    return make


DSPARK = {"markov_rank": 4, "confidence_inputs": 20, "sample_from_anchor": True, "own_head": True}
CHAIN = by_options("model", k=3)
FIXED = by_options("model", k=3, tree=8, tree_shape="fixed", tree_rates=(0.5, 0.25, 0.15))
DYNAMIC = by_options("model", k=3, tree=7)
METHODS = {
    "token": (CHAIN, "token"),
    "block": (CHAIN, "block"),
    "gumbel": (CHAIN, "gumbel"),
    "adaptive": (by_options("model", k=4, confidence=0.3), None),
    "adaptive-token": (by_options("model", k=4, confidence=0.3), "token"),
    "fixed-tree": (FIXED, None),
    "fixed-tree-gumbel": (FIXED, "gumbel"),
    "dynamic-tree": (DYNAMIC, None),
    "dynamic-tree-token": (by_options("model", k=3, tree=7, confidence=0.1), "token"),
    "trimmed": (by_options("model", k=2, draft_vocab=2), None),
    "other-tokenizer": (other_tokenizer, None),
    "bigram": (bigram, None),
    "lookup": (by_options("lookup", k=4), None),
    "lookup-block": (by_options("lookup", k=4), "block"),
    "recycle": (by_options("recycle", k=3, tree=6), None),
    "skip": (by_options("skip:0m,1ac", k=3), None),
    "skip-tree": (by_options("skip:1-", k=2, tree=4), None),
    "self": (by_options("self", k=3), None),
    "lookup+model": (by_options("lookup+model", k=2), None),
    "lookup+tree": (by_options("lookup+model", k=2, tree=4, tree_shape="fixed"), None),
    "lookup+recycle": (by_options("lookup+recycle", k=2, tree=4), "token"),
    "auto": (automatic(by_options("model", k=4, auto=True)), None),
    "auto-tree": (automatic(by_options("lookup+model", k=3, tree=7, auto=True)), None),
    "suffix": (by_options("suffix", k=4), None),
    "dflash": (with_heads("dflash"), "token"),
    "dflash-tree": (with_heads("dflash", tree=7), None),
    "dspark": (with_heads("dflash", DSPARK, confidence=0.2), "block"),
    "eagle3": (with_heads("eagle3", {"layers": 2}, k=3), "token"),
    "eagle3-tree": (with_heads("eagle3", {"own_embedding": True}, k=3, tree=7), None),
    "pard": (with_masks(k=3), "token"),
    "pard-tree": (automatic(with_masks("lookup+model", k=3, tree=7, auto=True)), None),
}
# Where a method has no meaning for a family, it meets Llama in that one's place.
UNFIT = {
    "eagle3": {"t5"},
    "eagle3-tree": {"t5"},
    "pard": {"t5", "gpt2"},
    "pard-tree": {"t5", "gpt2"},
}


def contract_of(name, family, kernel="auto"):
    make_drafter, verifier = METHODS[name]
    family = "llama" if family in UNFIT.get(name, ()) else family
    return Contract(make_drafter, VERIFIERS.get(verifier), family, kernel)


def keeps_the_contract(name, family, mesh=None, kernel="auto"):
    contract = contract_of(name, family, kernel)
    contract.check(mesh)
    rounds = [one for done in contract.greedy_equals_plain() for one in done.by_round]
    # Or the clauses would hold for want of anything to get wrong.
    assert any(one.accepted > 1 for one in rounds)
    assert any(one.rejected for one in rounds)
