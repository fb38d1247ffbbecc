"""Every method, as the options that select it. A draft model is the target's first layer."""

import numpy as np
from flax import nnx

from specjax.core.verifiers import VERIFIERS
from specjax.drafters import ChainDrafter, Intersection, ModelPredictor, fit_ngram
from specjax.factory.draft_config import DraftConfig
from specjax.kernels.layouts import is_packed
from specjax.kernels.quantization import quantized
from specjax.models.layers import Linear
from specjax.testing import BATCH_SIZE, Contract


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
}


def contract_of(name, family, kernel="auto"):
    make_drafter, verifier = METHODS[name]
    return Contract(make_drafter, VERIFIERS.get(verifier), family, kernel)


def keeps_the_contract(name, family, mesh=None, kernel="auto"):
    contract = contract_of(name, family, kernel)
    contract.check(mesh)
    rounds = [one for done in contract.greedy_equals_plain() for one in done.by_round]
    # Or the clauses would hold for want of anything to get wrong.
    assert any(one.accepted > 1 for one in rounds)
    assert any(one.rejected for one in rounds)
