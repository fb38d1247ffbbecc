import jax
import numpy as np
from scipy.special import logsumexp

from specjax.core import Draft, History, Tokens, Tree
from specjax.core.timestamps import TimestampRules

END, FIRST, LATEST_START, VOCAB = 4, 7, 9, 16
ROWS, NODES = 200, 6


def by_the_rules(output, logits):
    """Whisper's rules, one after another, for one output."""
    logits, stamps = logits.copy(), [token for token in output if token >= FIRST]
    logits[FIRST - 1] = -np.inf
    closes = len(output) > 1 and output[-2] < FIRST <= output[-1]
    if closes:
        logits[:END] = -np.inf
    elif output and output[-1] >= FIRST:
        logits[FIRST:] = -np.inf
    if stamps:
        logits[FIRST : stamps[-1] + (not closes)] = -np.inf
    if not output:
        logits[:FIRST] = logits[LATEST_START + 1 :] = -np.inf
    if logsumexp(logits[FIRST:]) > logits[:FIRST].max():
        logits[:FIRST] = -np.inf
    return logits


def test_the_rules_hold_at_every_node_of_a_tree_and_only_where_wanted():
    random = np.random.default_rng(0)

    def after(output):
        even = np.where(np.arange(VOCAB) < FIRST, 9.0, 0)  # It rules out no text by likelihood.
        return int(random.choice(np.flatnonzero(np.isfinite(by_the_rules(output, even)))))

    outputs, paths = [[] for _ in range(ROWS)], []
    parents = random.integers(np.arange(1, NODES), size=(ROWS, NODES - 1))
    for row, output in enumerate(outputs):
        for _ in range(row % 5):
            output.append(after(output))
        paths.append(own := [output])
        for parent in parents[row]:
            own.append([*own[parent], after(own[parent])])
    prompt = [VOCAB - 1, 5]  # A timestamp in the prompt counts for nothing.
    history = History(Tokens.of([prompt + one for one in outputs], 16), np.full(ROWS, 2))
    tokens = np.array([[path[-1] for path in own[1:]] for own in paths])
    logits = random.normal(0, 2, (ROWS, NODES, VOCAB)).astype(np.float32)
    rules = TimestampRules(np.arange(ROWS) > 9, END, FIRST, LATEST_START)

    @jax.jit
    def ruled():
        draft = Draft(tokens, None, None, Tree.from_parents(parents))
        parts = (logits, draft, 0), (logits[:, 2:4], draft, 2), (logits[:, :1], None, 0)
        return [rules.applied_to(own, history, *rest) for own, *rest in parts]

    expected = np.array(
        [list(map(by_the_rules, *pair)) for pair in zip(paths, logits, strict=True)]
    )
    expected[:10] = logits[:10]
    for found, nodes in zip(ruled(), (slice(None), slice(2, 4), slice(1)), strict=True):
        np.testing.assert_array_equal(found, expected[:, nodes])
