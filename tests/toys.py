"""Models and drafters small enough to enumerate or to script, and ways to run them."""

import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import sentencepiece
from flax import struct
from scipy import stats

from specjax import Engine, Request, Settings, core, load_model
from specjax.checkpoints import ByteTokenizer
from specjax.checkpoints.fill import fill
from specjax.checkpoints.random_weights import RandomWeights
from specjax.core import (
    Draft,
    Outcome,
    Output,
    Prefill,
    Sampling,
    Stopping,
    Tokens,
    Turn,
    Verdict,
    rows,
)
from specjax.drafters import ChainDrafter
from specjax.engine.completion import split_into_rounds
from specjax.factory.meshes import make_mesh
from specjax.models import SHAPES, Partitioning

P, Q = [0.5, 0.3, 0.2], [0.2, 0.3, 0.5]  # "The small pair": acceptance is 0.7.
STATES = 101
T5X = Path(__file__).parent / "data/t5x"
# Five rows, which no mesh divides: greedy and seeded, with prompts and limits of many lengths.
RAGGED = [
    Request("a", Settings(max_new_tokens=30)),
    Request("A longer one", Settings(max_new_tokens=19, temperature=1.0, seed=1)),
    Request("Three", Settings(max_new_tokens=1, seed=2)),
    Request("Filters", Settings(max_new_tokens=25, temperature=0.8, top_p=0.9, top_k=40, seed=3)),
    Request(
        "Last " * 9, Settings(max_new_tokens=24, temperature=1.0, presence_penalty=1.0, seed=4)
    ),
]


class Toy(struct.PyTreeNode):
    """Looks its logits up by a hash of the whole sequence, so a fault in its cache shows."""

    table: jax.Array  # [STATES, V]
    hashed: jax.Array  # 0 to look up by length alone
    context_length: int = struct.field(pytree_node=False, default=10_000)
    is_encoder_decoder = False

    @property
    def vocab_size(self):
        return self.table.shape[1]

    def logits_after(self, sequence):
        terms = (int(self.hashed) * token * 4 ** (at % 5) + 1 for at, token in enumerate(sequence))
        return np.asarray(self.table, np.float64)[sum(terms) % STATES]

    def prefill(self, prompt, room, hidden_layers=()):
        ids = jnp.pad(prompt.ids, ((0, 0), (0, room)))
        return Prefill(Tokens(ids, jnp.maximum(prompt.length - 1, 0)), prompt)

    def extend(self, cache, tokens, offset=0, tree=None, hidden_layers=()):
        ids = rows.write(cache.ids, cache.length + offset, tokens.ids, tokens.length)
        states = jnp.cumsum(self.hashed * ids * 4 ** (jnp.arange(ids.shape[1]) % 5) + 1, axis=1)
        slots = (cache.length + offset)[:, None] + jnp.arange(tokens.ids.shape[1])
        return Output(self.table[rows.take(states, slots) % STATES]), cache.replace(ids=ids)

    def commit(self, cache, count, path=None):
        return cache.replace(length=cache.length + count)


def random_toy(seed, vocab_size=3):
    table = np.random.default_rng(seed).normal(size=(STATES, vocab_size))
    return Toy(jnp.asarray(table, jnp.float32), jnp.int32(1))


def constant(logits):
    return Toy(jnp.tile(jnp.asarray(logits, jnp.float32), (STATES, 1)), jnp.int32(0))


def scripted(tokens, vocab_size=10):
    """After a prompt of one token, greedily gives `tokens`, and then the last of them for ever."""
    order = np.pad(tokens, (1, STATES - 1 - len(tokens)), mode="edge")
    return Toy(jnp.asarray(4 * np.eye(vocab_size, dtype=np.float32)[order]), jnp.int32(0))


class FixedDrafter(struct.PyTreeNode):
    """Proposes the same tokens in every round, as point masses."""

    tokens: jax.Array  # [B, N]
    length: jax.Array  # [B]
    vocab_size: int = struct.field(pytree_node=False, default=10)
    hidden_layers = ()

    @property
    def size(self):
        return self.tokens.shape[1]

    def init(self, prompt, target, room):
        return None

    def propose(self, state, turn):
        return Draft(self.tokens, jax.nn.one_hot(self.tokens, self.vocab_size), self.length), state

    def update(self, state, outcome):
        return state


def redraw_from_p(key, draft, target_probs):
    """A biased verifier: the correction comes from p, not from the residual."""
    verdict = core.verify_tokens(key, draft, target_probs)
    token = core.draw(jax.random.fold_in(key, 7), target_probs[verdict.num_accepted])
    return Verdict(verdict.num_accepted, token)


def accept_all(key, draft, target_probs):
    return Verdict(draft.length, core.draw(key, target_probs[draft.length]))


@functools.cache
def tiny(family, dtype="float32", kernel="auto"):
    return load_model(f"random:{family}-tiny", dtype, kernel)


def variant(family, **changes):
    model = dataclasses.replace(SHAPES[f"{family}-tiny"], **changes).build(jnp.float32)
    fill(model, RandomWeights(0))
    return model


def on_mesh(text):
    return Partitioning(make_mesh(text))


def same_weights(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


def perturbed(model, noise=0.12):
    """Unrelated random models almost never agree, so drafts are noisy copies of the target."""
    generator = np.random.default_rng(0)

    def shake(weight):
        factor = 1 + noise * generator.standard_normal(weight.shape, np.float32)
        return jax.device_put((np.asarray(weight, np.float32) * factor).astype(weight.dtype))

    return jax.tree.map(shake, model)


def drafting(model, k, target=None):
    return ChainDrafter.of(model, k, (target or model).vocab_size)


def inputs(prompts, limit, *, seeds=None, end=(), width=None, **sampling):
    """The arguments of `core.start`, from the prompt to the stop rules."""
    batch = len(prompts)
    seeds = np.arange(batch) if seeds is None else seeds
    keys = jax.random.wrap_key_data(np.stack([np.zeros(batch), seeds], 1).astype(np.uint32))
    stopping = Stopping.of(batch, limit, [end] * batch)
    return Tokens.of(prompts, width), keys, Sampling.of(batch, **sampling), stopping


jit_decode = jax.jit(core.decode, static_argnums=(6, 7))
jit_start = jax.jit(core.start, static_argnums=6)
jit_step = jax.jit(core.step)


def decode(target, drafter, prompts, limit, *, buffer=16, verifier=core.verify_tokens, **settings):
    return jit_decode(target, drafter, *inputs(prompts, limit, **settings), buffer, verifier)


def per_row(state, array):
    lengths = np.asarray(state.history.tokens.length) - np.asarray(state.history.prompt_length)
    return [row[:length].tolist() for row, length in zip(np.asarray(array), lengths, strict=True)]


def outputs(state):
    return per_row(state, state.log.token)


def rounds(state):
    """Every row's rounds, in one list."""
    logs = zip(per_row(state, state.log.origin), per_row(state, state.log.drafted), strict=True)
    return [one for origins, drafted in logs for one in split_into_rounds(origins, drafted)]


def fit(counts, probabilities):
    """The p-value of a chi-squared test; 0 if something impossible was seen."""
    counts, expected = np.asarray(counts), np.asarray(probabilities) * np.sum(counts)
    if counts[expected == 0].any():
        return 0.0
    counts, expected = counts[expected > 0], expected[expected > 0]
    if len(counts) == 1:
        return 1.0
    return stats.chisquare(counts, expected * counts.sum() / expected.sum()).pvalue


def reference_probs(
    logits,
    prompt=(),
    output=(),
    *,
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    min_p=0.0,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
):
    """The sampling rules, written plainly and apart from the library."""
    logits = np.array(logits, np.float64)
    for token in {*prompt, *output}:
        logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
    for token in set(output):
        logits[token] -= presence_penalty + frequency_penalty * list(output).count(token)
    if temperature == 0:
        return np.eye(len(logits))[logits.argmax()]
    p = np.exp((logits - logits.max()) / temperature)
    if 0 < top_k < len(p):
        p[p < np.sort(p)[-top_k]] = 0
    p /= p.sum()
    if top_p < 1:
        p = np.array([x if p[p > x].sum() < top_p else 0 for x in p])
    p[p < min_p * p.max()] = 0
    return p / p.sum()


def reciting(text, draft=None, **changes):
    """An engine that answers any one-character prompt with `text`, then the end token."""

    def model(text):
        data = text.encode() if isinstance(text, str) else text
        return scripted([*(byte + 3 for byte in data), ByteTokenizer.end_token], 259)

    drafter = drafting(model(text if draft is None else draft), 3)
    return Engine(model(text), drafter, ByteTokenizer(), (ByteTokenizer.end_token,), **changes)


@jax.jit
def teacher_forced(model, prompt, output):
    """The logits before each output token, from one pass with nothing to roll back."""
    prefill = model.prefill(prompt, output.ids.shape[1] + 1)
    ids = jnp.concatenate([prefill.context.last[:, None], output.ids[:, :-1]], axis=1)
    return model.extend(prefill.cache, Tokens(ids, output.length))[0].logits


def sentencepiece_model(folder, texts=("a b",), **options):
    """Trains `sp.model` in the folder, and returns its path."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=folder / "sp", minloglevel=2, **options
    )
    return folder / "sp.model"


@functools.partial(jax.jit, static_argnums=(3, 4))
def chain_logits(target, predictor, text, root, depth):
    """A predictor's logits [depth, V] and last state, along `text` [T] from position `root` on.

    The two tokens before the root are committed by a round, so `update` is tested too.
    """
    layers, one = predictor.hidden_layers, jnp.ones(1, jnp.int32)
    prompt = Tokens(text[None, : root - 1], one * (root - 1))
    prefill = target.prefill(prompt, 16, layers)
    state = predictor.init(prompt, prefill, 16)
    nodes = Tokens(text[None, root - 2 : root + 1], 3 * one)
    output, _ = target.extend(prefill.cache, nodes, hidden_layers=layers)
    emitted = Tokens(text[None, root - 1 : root + 2], 2 * one)
    outcome = Outcome(None, nodes, output, jnp.arange(3)[None], emitted)
    state, found = predictor.update(state, outcome), []
    for step in range(depth):
        node = Tokens(text[None, root + step, None], one)
        logits, state, _ = predictor.extend(state, Turn(*[None] * 6), node, jnp.int32(step))
        found.append(logits[0, 0])
    return jnp.stack(found), state
