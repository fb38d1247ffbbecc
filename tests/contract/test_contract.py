"""Each method meets one family in CI, some of them on a mesh; the rest are `full_size`."""

import jax
import jax.numpy as jnp
import pytest
from flax import struct

from specjax.core import Draft, verify_tokens
from specjax.testing import FAMILIES, BrokenContractError, Contract
from tests import toys
from tests.contract.methods import CHAIN, METHODS, keeps_the_contract

QUICK = ("block", "dynamic-tree", "lookup+model")
ON_A_MESH = ("fixed-tree", "trimmed", "other-tokenizer", "recycle", "skip-tree", "lookup+tree")
ON_A_MESH += ("dflash-tree", "dspark", "eagle3-tree", "pard")
MESH = "data=2,model=2"


def cases():
    for index, name in enumerate(METHODS):
        first, second, third = (FAMILIES[(index + turn) % 3] for turn in range(3))
        in_ci = () if name in QUICK else pytest.mark.thorough
        yield pytest.param(name, first, MESH if name in ON_A_MESH else None, marks=in_ci)
        yield pytest.param(name, second, MESH, marks=pytest.mark.full_size)
        yield pytest.param(name, third, None, marks=pytest.mark.full_size)


@pytest.mark.parametrize(("name", "family", "mesh"), list(cases()))
def test_every_method_keeps_the_contract(name, family, mesh):
    keeps_the_contract(name, family, mesh)


# On a CPU, `xla` gives a GPU's programs, and `pallas` a TPU's.
ON_ACCELERATORS = {
    "block": ("t5", None, "xla"),
    "auto": ("llama", MESH, "xla"),
    "fixed-tree": ("gpt2", None, "xla"),
    "auto-tree": ("llama", None, "xla"),
    "gumbel": ("t5", MESH, "pallas"),
    "dflash-tree": ("llama", None, "xla"),
    "eagle3-tree": ("llama", None, "pallas"),
    "pard-tree": ("llama", None, "xla"),
}


def accelerator_cases():
    for index, name in enumerate(METHODS):
        if name in ON_ACCELERATORS:
            yield pytest.param(name, *ON_ACCELERATORS[name], marks=pytest.mark.thorough)
        else:
            yield pytest.param(name, FAMILIES[index % 3], None, "xla", marks=pytest.mark.full_size)


@pytest.mark.parametrize(("name", "family", "mesh", "kernel"), list(accelerator_cases()))
def test_so_it_does_in_an_accelerators_programs(name, family, mesh, kernel):
    keeps_the_contract(name, family, mesh, kernel)


class Faulty(struct.PyTreeNode):
    inner: object
    spoil: object = struct.field(pytree_node=False)
    size, hidden_layers = 3, ()

    def init(self, prompt, target, room):
        return self.inner.init(prompt, target, room)

    def propose(self, state, turn):
        draft, state = self.inner.propose(state, turn)
        return self.spoil(draft), state

    def update(self, state, outcome):
        return self.inner.update(state, outcome)


def drop_unlikely_tokens(draft):
    own = jnp.take_along_axis(draft.probs, draft.tokens[..., None], -1)[..., 0]
    return draft.replace(length=jnp.cumprod(own > 0.3, axis=1).sum(1))


def copy_the_first_row(draft):
    return Draft(jnp.broadcast_to(draft.tokens[0], draft.tokens.shape), None, draft.length)


def take_the_argmax(draft):
    return draft.replace(tokens=jnp.argmax(draft.probs, -1))


@pytest.mark.parametrize(
    ("spoil", "verifier", "fault"),
    [
        (drop_unlikely_tokens, verify_tokens, "do not follow the target"),
        pytest.param(take_the_argmax, None, "do not follow the target", marks=pytest.mark.thorough),
        pytest.param(copy_the_first_row, None, "depend", marks=pytest.mark.thorough),
        pytest.param(jax.jit(lambda x: x), toys.accept_all, "differs", marks=pytest.mark.thorough),
        pytest.param(
            jax.jit(lambda x: x), toys.redraw_from_p, "follow", marks=pytest.mark.thorough
        ),
    ],
)
def test_a_faulty_method_breaks_it(spoil, verifier, fault):
    with pytest.raises(BrokenContractError, match=fault):
        Contract(lambda target: Faulty(CHAIN(target), spoil), verifier).check()
