import numpy as np
import pytest

from specjax import InputError
from specjax.core import Tokens
from specjax.drafters import fit_ngram
from tests import toys

TEXTS = [[1, 2, 1, 2], [1, 1, 3, 2]]


def probs(model, token):
    return np.exp(model.extend(None, Tokens.of([[token]]))[0].logits[0, 0])


def test_counts_and_smoothing():
    unigram = np.array([0, 4, 3, 1]) / 8
    np.testing.assert_allclose(probs(fit_ngram(TEXTS, 4, order=1), 1), unigram, 1e-6)
    bigram = fit_ngram(TEXTS, 4, start_token=0)
    np.testing.assert_allclose(probs(bigram, 1), (np.array([0, 1, 2, 1]) + 3 * unigram) / 7, 1e-6)
    np.testing.assert_allclose(probs(bigram, 0), (np.array([0, 2, 0, 0]) + unigram) / 3, 1e-6)
    assert bigram.prefill(Tokens.of([[3, 2]]), 4).context.last.tolist() == [0]
    with pytest.raises(InputError, match="no tokens"):
        fit_ngram([[]], 4)


def test_a_bigram_that_knows_the_text_is_always_accepted():
    script = [2, 3, 4, 5] * 4
    target = toys.scripted(script)
    state = toys.decode(target, toys.drafting(fit_ngram([[0, *script]], 10), 3), [[0]], 16)
    assert toys.outputs(state) == [script]
    assert [r.accepted for r in toys.rounds(state)] == [3] * 4
