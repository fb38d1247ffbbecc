"""Tests of exactness that every drafter, verifier and model family must pass, including your own.

    Contract(lambda target: MyDrafter(k=3)).check()

They use a random target with a vocabulary of four tokens. Even a poor draft is then often accepted,
and every possible output can be enumerated. They need no network and no test framework.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from specjax.checkpoints import Checkpoint, load_model, open_checkpoint
from specjax.checkpoints.random_weights import RandomWeights
from specjax.core import Drafter, History, Sampling, Tokens, Verifier, distribution
from specjax.core.traits import drafter_traits
from specjax.engine import Completion, Engine, Request, Settings
from specjax.engine.packing import Shape
from specjax.errors import InputError
from specjax.factory.meshes import make_mesh
from specjax.families.family import random_shapes
from specjax.models import Partitioning, SpeechConfig, Transformer

__all__ = ["BrokenContractError", "Contract", "tiny_checkpoint"]

FAMILIES = ("t5", "llama", "gpt2")
VOCAB_SIZE = 4
BATCH_SIZE = 128  # All tests use batches of one shape, so that they share a compiled loop.
LONGEST_PROMPT, LIMIT = 12, 16
SAMPLES, SAMPLED_TOKENS = 16 * BATCH_SIZE, 4
FALSE_ALARM_RATE = 1e-4
_SAMPLED_PROMPT = [1, 2, 0, 1, 2, 3, 0, 1, 2]  # It repeats itself, for drafters that copy.
_SAMPLED_WITH: tuple[dict[str, Any], ...] = (
    {"temperature": 1.3},
    {"temperature": 1.0, "top_k": 3, "frequency_penalty": 0.4},
)


class BrokenContractError(AssertionError):
    """A method has failed one of the tests of `Contract`. The message says which, and how."""


def tiny_checkpoint(family: str) -> Checkpoint:
    """Returns the contract's target as a checkpoint, for example to train a draft for it.

    Args:
        family: "t5", "llama", "gpt2", or any other of text with a shape `random:FAMILY-tiny`.

    Returns:
        A tiny model of that family, with fixed random weights and a vocabulary of four tokens.

    Raises:
        InputError: If the family is not one of those.
    """
    of_text = (name for name, one in random_shapes().items() if not isinstance(one, SpeechConfig))
    known = [name.removesuffix("-tiny") for name in of_text if name.endswith("-tiny")]
    if family not in known:
        raise InputError(f"family must be one of {', '.join(known)}, not {family!r}")
    config: Any = random_shapes()[f"{family}-tiny"]
    narrow = {"width": 16, "mlp_width": 16} | ({} if family == "gpt2" else {"head_size": 4})
    config = dataclasses.replace(config, vocab_size=VOCAB_SIZE, **narrow)
    return open_checkpoint(f"random:{family}-tiny").with_weights(config, RandomWeights(0))


@functools.cache
def tiny_target(family: str, mesh: str | None = None, kernel: str = "auto") -> Transformer:
    """Loads `tiny_checkpoint(family)` in float32, once for each mesh and kernel."""
    layout = Partitioning(make_mesh(mesh))
    return load_model(tiny_checkpoint(family), "float32", kernel, layout)


@dataclasses.dataclass(frozen=True)
class Contract:
    """The tests of exactness for one method. A test that fails raises `BrokenContractError`.

    Attributes:
        make_drafter: A function that builds the drafter, given the target.
        verifier: The verifier to test. The default is the one that an `Engine` would choose.
        family: The target's family, as in `tiny_checkpoint`.
        kernel: The target's kernels. On a CPU, "xla" tests a GPU's programs and "pallas" a TPU's.
    """

    make_drafter: Callable[[Transformer], Drafter | None]
    verifier: Verifier | None = None
    family: str = "llama"
    kernel: str = "auto"

    def check(self, mesh: str | None = None) -> None:
        """Runs all the tests.

        Args:
            mesh: A mesh such as "data=2,model=2", which needs that many devices. The test of
                sharding runs only if it is given.

        Raises:
            BrokenContractError: At the first test that fails.
        """
        self.greedy_equals_plain()
        # Rows that affect each other would fail the test of limits too, with a misleading message.
        self.rows_are_independent()
        self.end_tokens_and_limits_hold()
        self.samples_follow_the_target()
        if mesh is not None:
            self.sharded_equals_unsharded(mesh)

    def greedy_equals_plain(self) -> list[Completion]:
        """Tests that greedy output equals plain decoding's.

        Returns:
            The method's completions, which show how many drafted tokens were accepted.
        """
        requests = _varied_requests(temperatures=(0.0,))
        ours, plain = self._complete(requests), _complete(self._plain, requests)
        _require_equal("greedy output differs from plain decoding", ours, [c.tokens for c in plain])
        return ours

    def end_tokens_and_limits_hold(self) -> None:
        """Tests that end tokens and limits only truncate the output, even in mid-draft."""
        requests = _varied_requests()
        cut, expected = [], []
        for index, whole in enumerate(self._complete(requests)):
            limit, ends = index % (LIMIT + 1), [(), (index // 7 % VOCAB_SIZE,)][index // 3 % 2]
            cut.append(requests[index].replace(max_new_tokens=limit, end_tokens=ends))
            last = next((at for at, token in enumerate(whole.tokens) if token in ends), LIMIT)
            expected.append(whole.tokens[: min(limit, last + 1)])
        _require_equal("an end token or limit changed the output", self._complete(cut), expected)

    def rows_are_independent(self) -> None:
        """Tests that a row gets the same tokens in the same rounds when its neighbours change.

        `AutoDrafter` sizes its drafts from the whole batch by design, so only its tokens must
        agree.
        """
        requests = _varied_requests()
        first, some = self._complete(requests)[:-4:7], requests[:-4:7]
        filler = [Request([0], Settings(max_new_tokens=0))] * (BATCH_SIZE - len(some))
        again = self._complete([*filler, *some[::-1]])[len(filler) :][::-1]
        _require_equal("a row depends on the others", again, [c.tokens for c in first])
        by_batch = drafter_traits(self._engine.drafter).auto_drafter is not None
        if not by_batch and [c.by_round for c in first] != [c.by_round for c in again]:
            raise BrokenContractError("a row's drafts depend on the other rows")

    def samples_follow_the_target(self) -> None:
        """Tests sampled outputs against their exact probabilities, with and without filters."""
        for options in _SAMPLED_WITH:
            settings = Settings(max_new_tokens=SAMPLED_TOKENS, **options)
            requests = [Request(_SAMPLED_PROMPT, settings.replace(seed=i)) for i in range(SAMPLES)]
            outputs = np.array([completion.tokens for completion in self._complete(requests)])
            shape = (VOCAB_SIZE,) * SAMPLED_TOKENS
            seen = np.zeros(shape)
            np.add.at(seen, tuple(outputs.T), 1)
            probs = _law(self._plain.target, Sampling.of(seen.size, **options))
            expected = SAMPLES * np.asarray(probs, np.float64).reshape(shape)
            # Shorter prefixes have fewer cells, and so show a smaller bias.
            for length in range(1, SAMPLED_TOKENS + 1):
                rest = tuple(range(length, SAMPLED_TOKENS))
                if (
                    p_value := _chi_squared_p_value(seen.sum(rest), expected.sum(rest))
                ) < FALSE_ALARM_RATE / 8:
                    raise BrokenContractError(
                        f"the first {length} sampled tokens do not follow the target "
                        f"with {options} (p = {p_value:.1g})"
                    )

    def sharded_equals_unsharded(self, mesh: str = "data=2,model=2") -> None:
        """Tests that the output on a mesh equals the output on one device."""
        requests = _varied_requests()
        sharded = _complete(self._engine_on(mesh), requests)
        whole = self._complete(requests)
        _require_equal(f"the output on {mesh} differs", sharded, [c.tokens for c in whole])

    def _complete(self, requests: Sequence[Request]) -> list[Completion]:
        return _complete(self._engine, requests)

    @functools.cached_property
    def _engine(self) -> Engine:
        return self._engine_on(None)

    @functools.cached_property
    def _plain(self) -> Engine:
        return Engine(tiny_target(self.family), batch_size=BATCH_SIZE)

    def _engine_on(self, mesh: str | None) -> Engine:
        target = tiny_target(self.family, mesh, self.kernel)
        drafter = self.make_drafter(target)
        return Engine(target, drafter, verifier=self.verifier, batch_size=BATCH_SIZE)


def _complete(engine: Engine, requests: Sequence[Request]) -> list[Completion]:
    """Decodes on a copy of the engine, so that a drafter that learns always starts afresh."""
    engine, completions = engine.replace(), []
    for rows in engine.batches(engine.encode(requests)):
        completions += engine.begin(rows, Shape(BATCH_SIZE, LONGEST_PROMPT, LIMIT)).finish(LIMIT)
    return completions


def _varied_requests(temperatures: Sequence[float] = (0.0, 1.0)) -> list[Request]:
    """Builds a batch of varied requests. Penalties stop a random model repeating one token."""
    generator = np.random.default_rng(0)
    return [
        Request(
            generator.integers(VOCAB_SIZE, size=1 + index % LONGEST_PROMPT).tolist(),
            Settings(
                max_new_tokens=LIMIT,
                temperature=temperatures[index % len(temperatures)],
                frequency_penalty=index % 5 / 4,
                seed=index,
            ),
        )
        for index in range(BATCH_SIZE)
    ]


def _require_equal(fault: str, completions: Sequence[Completion], expected: Sequence[Any]) -> None:
    for row, (completion, tokens) in enumerate(zip(completions, expected, strict=True)):
        if completion.tokens != tokens:
            raise BrokenContractError(f"{fault}: row {row} is {completion.tokens}, not {tokens}")


@jax.jit
def _law(target: Transformer, sampling: Sampling) -> jax.Array:
    """Computes the probability of every possible output, with one plain pass over each."""
    outputs = jnp.array(list(itertools.product(range(VOCAB_SIZE), repeat=SAMPLED_TOKENS)))
    ones = jnp.ones(len(outputs), jnp.int32)
    prompt = Tokens(ones[:, None] * jnp.array(_SAMPLED_PROMPT), ones * len(_SAMPLED_PROMPT))
    prefill = target.prefill(prompt, SAMPLED_TOKENS)
    context = prefill.context
    inputs = jnp.concatenate([context.last[:, None], outputs[:, :-1]], axis=1)
    logits = target.extend(prefill.cache, Tokens(inputs, ones * SAMPLED_TOKENS))[0].logits
    whole = jnp.concatenate([context.ids, outputs], axis=1)

    def token_prob(at: jax.Array) -> jax.Array:
        history = History(Tokens(whole, context.length + at), context.length)
        p, _ = distribution(logits[:, at, None], sampling, history)
        return p[jnp.arange(len(outputs)), 0, outputs[:, at]]

    return jax.lax.map(token_prob, jnp.arange(SAMPLED_TOKENS)).prod(0)


def _chi_squared_p_value(seen: np.ndarray, expected: np.ndarray) -> float:
    """Tests the counts with rare outputs pooled. It returns 0 if an impossible one occurred."""
    if seen[expected == 0].any():
        return 0.0
    order = np.argsort(expected, axis=None)
    seen, expected = seen.flat[order], expected.flat[order]
    pooled = max(np.searchsorted(expected, 5), np.searchsorted(expected.cumsum(), 5) + 1)
    seen, expected = (np.append(one[pooled:], one[:pooled].sum()) for one in (seen, expected))
    return float(stats.chi2.sf(((seen - expected) ** 2 / expected).sum(), max(1, len(seen) - 1)))
