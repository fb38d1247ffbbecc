"""The round, and the loop around it. Plain decoding is the same code with `drafter=None`."""

import jax
import jax.numpy as jnp
from jax import lax

from specjax.core import rows
from specjax.core.protocols import Drafter, Model, Turn, Verifier
from specjax.core.records import Draft, History, Outcome, Output, Prefill, Tokens, Verdict
from specjax.core.sampling import Sampling, greedy_choice, penalise, standardise
from specjax.core.state import Log, State
from specjax.core.stopping import Finish, Stopping, cut
from specjax.core.traits import drafter_traits, is_coupled, is_straight_line
from specjax.core.verifiers import greedy_rule, verify_tokens, without_loops
from specjax.errors import InputError


def step(
    target: Model, drafter: Drafter | None, state: State, verifier: Verifier = verify_tokens
) -> State:
    """Runs one round for the whole batch: draft, score, verify, commit.

    This is Algorithm 1 of Leviathan et al. (2023), with the acceptance rule left to `verifier`.

    Args:
        target: The model whose distribution the output follows.
        drafter: What proposes tokens, or None for a step of plain decoding.
        state: The state from `start`, or from the last round.
        verifier: The acceptance rule.

    Returns:
        The next state, in which every running row has from 1 to K + 1 more tokens.
    """
    coupled = is_coupled(verifier)
    with jax.named_scope("draft"):
        draft, state = propose(target, drafter, state, coupled)
    if coupled and drafter_traits(drafter).often_empty and not is_straight_line(target):
        return _plain_if_empty(target, drafter, state, draft, verifier)
    return after_drafting(target, drafter, state, draft, verifier)


def after_drafting(
    target: Model, drafter: Drafter | None, state: State, draft: Draft, verifier: Verifier
) -> State:
    """The rest of `step`, given the result of `propose`."""
    straight_line = is_straight_line(target)
    with jax.named_scope("score"):
        nodes = nodes_of(state, draft)
        if straight_line:  # The pass must compile alike, whatever has been drafted.
            nodes = lax.optimization_barrier(nodes)
        output, cache = target.extend(
            state.cache, nodes, tree=draft.tree, hidden_layers=hidden_layers_of(drafter)
        )

    with jax.named_scope("verify"):
        verdict, usable = _verify(state, draft, output.logits, verifier, straight_line)
        _check_verdict(verdict, draft)

    with jax.named_scope("commit"):
        outcome, finish = _settle(state, draft, output, usable, verdict)
        return state.replace(
            history=state.history.append(outcome.emitted),
            log=state.log.record(state.history.generated, outcome, verdict),
            finish=finish,
            cache=target.commit(cache, outcome.emitted.length, verdict.path),
            drafter_state=None if drafter is None else drafter.update(state.drafter_state, outcome),
        )


def _verify(
    state: State, draft: Draft, logits: jax.Array, verifier: Verifier, straight_line: bool
) -> tuple[Verdict, jax.Array]:
    """Returns each row's verdict, and whether the logits at each node were usable."""
    _, keys = round_keys(state, draft.tokens.shape[1], is_coupled(verifier))
    logits = penalise(logits.astype(jnp.float32), state.sampling, state.history, draft)
    if state.sampling.all_greedy and (rule := greedy_rule(verifier, draft)):
        best, top = greedy_choice(logits)  # Neither p nor q is then written out.
        return jax.vmap(rule)(keys, draft, best), jnp.isfinite(top)
    target_probs, usable = standardise(logits, state.sampling)
    rule = without_loops(verifier, draft) if straight_line else verifier
    return jax.vmap(rule)(keys, draft, target_probs), usable


def start(
    target: Model,
    drafter: Drafter | None,
    prompt: Tokens,
    keys: jax.Array,
    sampling: Sampling,
    stopping: Stopping,
    max_new_tokens: int,
    prefill: Prefill | None = None,
) -> State:
    """Prefills the target and the drafter.

    Args:
        target: The model whose distribution the output follows.
        drafter: What proposes tokens, or None for plain decoding.
        prompt: The prompts [B, T]. A row with an empty prompt is filler, and starts finished.
        keys: A PRNG key for each row [B].
        sampling: Each row's sampling settings.
        stopping: Each row's limit and end tokens. The target's context also caps the limit.
        max_new_tokens: The size of the output buffers. It is static, and caps each row's limit.
        prefill: The target's prefill, if that is done. It needs `room_for` this drafter, and the
            hidden states that the drafter reads.

    Returns:
        The state before the first round.
    """
    room = room_for(drafter, max_new_tokens)
    if prefill is None:
        prefill = target.prefill(prompt, room, hidden_layers_of(drafter))
    context = prefill.context
    limit = jnp.clip(stopping.limit, 0, max_new_tokens)
    limit = jnp.minimum(limit, target.context_length - context.length)
    idle = (limit <= 0) | (prompt.length == 0)
    return State(
        keys=keys,
        sampling=sampling,
        stopping=stopping.replace(limit=limit),
        history=History(
            context.replace(ids=jnp.pad(context.ids, ((0, 0), (0, room)))), context.length
        ),
        log=Log.empty(len(prompt.ids), max_new_tokens, sampling.details),
        finish=jnp.where(idle, Finish.LENGTH, Finish.RUNNING).astype(jnp.int32),
        cache=prefill.cache,
        drafter_state=None if drafter is None else drafter.init(prompt, prefill, room),
    )


def run(
    target: Model,
    drafter: Drafter | None,
    state: State,
    max_rounds: jax.Array | int = 2**31 - 1,
    verifier: Verifier = verify_tokens,
    fewest_rows: jax.Array | int = 1,
) -> State:
    """Repeats `step` in one `lax.while_loop`. Leaving it and entering again changes no token.

    Args:
        target: The model whose distribution the output follows.
        drafter: What proposes tokens, or None for plain decoding.
        state: The state from `start`, or from an earlier `run`.
        max_rounds: The loop ends after so many rounds.
        verifier: The acceptance rule.
        fewest_rows: The loop ends once fewer rows than this are running.

    Returns:
        The state after the last round.
    """

    def unfinished(carry: tuple[jax.Array, State]) -> jax.Array:
        rounds, state = carry
        return (rounds < max_rounds) & (state.running.sum() >= jnp.maximum(1, fewest_rows))

    def one_round(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        rounds, state = carry
        return rounds + 1, step(target, drafter, state, verifier)

    return lax.while_loop(unfinished, one_round, (jnp.int32(0), state))[1]


def decode(
    target: Model,
    drafter: Drafter | None,
    prompt: Tokens,
    keys: jax.Array,
    sampling: Sampling,
    stopping: Stopping,
    max_new_tokens: int,
    verifier: Verifier = verify_tokens,
) -> State:
    """Decodes a batch of prompts to the end, by `start` and then `run`.

    The arguments are theirs. Under `jax.jit`, `max_new_tokens` and `verifier` are static.

    Returns:
        The last state, whose `output` has the new tokens [B, max_new_tokens].
    """
    state = start(target, drafter, prompt, keys, sampling, stopping, max_new_tokens)
    return run(target, drafter, state, verifier=verifier)


def round_keys(state: State, size: int, coupled: bool) -> tuple[jax.Array, jax.Array]:
    """Returns this round's keys for drafting [B, N] and for verifying ([B], or [B, N + 1]).

    A running row grows in every round, so no key repeats. Under a coupled verifier, both sides get
    at each position the key that plain decoding would draw with there.
    """

    def at(key: jax.Array, position: jax.Array) -> jax.Array:
        return jax.random.split(jax.random.fold_in(key, position))

    def of_row(key: jax.Array, generated: jax.Array) -> tuple[jax.Array, jax.Array]:
        if coupled:
            keys = jax.vmap(at, (None, 0))(key, generated + jnp.arange(size + 1))[:, 1]
            return keys[:-1], keys
        draft_key, verify_key = at(key, generated)
        return jax.random.split(draft_key, size), verify_key

    return jax.vmap(of_row)(state.keys, state.history.generated)


def room_for(drafter: Drafter | None, max_new_tokens: int) -> int:
    """Returns how many slots a cache needs after the prompt: the output, and one whole block."""
    return max_new_tokens + (0 if drafter is None else drafter.size) + 1


def hidden_layers_of(drafter: Drafter | None) -> tuple[int, ...]:
    """Returns the target's hidden states that the drafter reads. Plain decoding reads none."""
    return () if drafter is None else drafter.hidden_layers


def propose(
    target: Model, drafter: Drafter | None, state: State, coupled: bool = False
) -> tuple[Draft, State]:
    """Asks the drafter for a draft, checks its shapes, and makes its placeholders harmless.

    Returns:
        The draft, which is empty if there is no drafter, and the state with the drafter's changes.
    """
    batch, vocab_size = len(state.keys), target.vocab_size
    if drafter is None:
        nothing = jnp.zeros((batch, 0), jnp.int32)
        return Draft(nothing, jnp.zeros((batch, 0, vocab_size)), jnp.zeros(batch, jnp.int32)), state

    keys, _ = round_keys(state, drafter.size, coupled)
    turn = Turn(state.history, state.sampling, state.running, keys, target, state.cache, coupled)
    proposed = drafter.propose(
        state.drafter_state, turn.replace(straight_line=is_straight_line(target))
    )
    if not (isinstance(proposed, tuple) and len(proposed) == 2 and isinstance(proposed[0], Draft)):
        raise InputError(f"{type(drafter).__name__}.propose must give a Draft, and then its state")
    draft, drafter_state = proposed
    draft = draft.with_probs(vocab_size)
    shapes = (draft.tokens.shape, draft.probs.shape, draft.length.shape)
    # Only a coupled verifier's tokens stay the same if the draft's width follows the batch's size.
    size = min(drafter.size, draft.tokens.shape[-1]) if coupled else drafter.size
    expected = ((batch, size), (batch, size, vocab_size), (batch,))
    if shapes != expected or draft.probs.dtype != jnp.float32:
        raise InputError(
            f"{type(drafter).__name__}.propose must give tokens, float32 probs and length "
            f"of shapes {expected}, not {shapes} with {draft.probs.dtype} probs"
        )
    # An id outside the vocabulary has no q, so it was picked without chance and may be dropped.
    foreign = (draft.tokens < 0) | (draft.tokens >= vocab_size)
    length = jnp.clip(draft.length, 0, rows.first_true(foreign)).astype(jnp.int32)
    tokens = jnp.where(rows.first(length, size), draft.tokens, 0).astype(jnp.int32)
    cache = state.cache if draft.cache is None else draft.cache
    return (
        draft.replace(tokens=tokens, length=length, cache=None),
        state.replace(drafter_state=drafter_state, cache=cache),
    )


def nodes_of(state: State, draft: Draft) -> Tokens:
    """Returns the root and the drafted tokens [B, N + 1]. A finished row has none."""
    ids = jnp.concatenate([state.history.tokens.last[:, None], draft.tokens], axis=1)
    return Tokens(ids, jnp.where(state.running, 1 + draft.length, 0))


def _plain_if_empty(
    target: Model, drafter: Drafter | None, state: State, draft: Draft, verifier: Verifier
) -> State:
    """Takes a plain step if no row has a draft, since a wide pass is slower even when empty.

    The verifier must be coupled, or a row's token would depend on the others' drafts.
    """

    def wide(state: State) -> State:
        return after_drafting(target, drafter, state, draft, verifier)

    def plain(state: State) -> State:
        return after_drafting(target, drafter, state, propose(target, None, state)[0], verifier)

    return lax.cond((state.running & (draft.length > 0)).any(), wide, plain, state)


def _check_verdict(verdict: Verdict, draft: Draft) -> None:
    if draft.tree is not None and verdict.path is None:
        raise InputError(
            "this verifier names no path, so it reads a tree as a chain, which is not exact; "
            "verify trees with token or gumbel"
        )


def _settle(
    state: State, draft: Draft, output: Output, usable: jax.Array, verdict: Verdict
) -> tuple[Outcome, jax.Array]:
    """Turns a verdict into the tokens that each row emits, and its `Finish`."""
    nodes = nodes_of(state, draft)
    chain = jnp.broadcast_to(jnp.arange(nodes.ids.shape[1]), nodes.ids.shape)
    path = chain if verdict.path is None else verdict.path
    accepted = rows.first(verdict.num_accepted, path.shape[1])
    ids = jnp.where(accepted, rows.take(nodes.ids, jnp.roll(path, -1, 1)), verdict.token[:, None])
    block = Tokens(ids.astype(jnp.int32), verdict.num_accepted.astype(jnp.int32) + 1)

    block, finish = cut(block, rows.take(usable, path), state.history.generated, state.stopping)
    emitted = block.replace(length=jnp.where(state.running, block.length, 0))
    finish = jnp.where(state.running, finish, state.finish)
    return Outcome(draft, nodes, output, path, emitted, state.history, state.sampling), finish
