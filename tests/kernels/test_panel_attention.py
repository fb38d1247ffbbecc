import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.kernels.attention import xla_attention
from specjax.kernels.masks import AttentionMask
from specjax.kernels.panel_attention import panel_attention, panels_of

pytestmark = pytest.mark.usefixtures("library")


def inputs(count, slots, size):
    random = np.random.default_rng(0)
    queries, keys, values = (
        random.normal(size=(3, n, 2, size)).astype(np.float32) for n in (count, slots, slots)
    )
    mask = AttentionMask(random.random((3, count)) < 0.9, np.int32([slots, slots // 2 + 1, 0]))
    return queries / np.float32(size**0.5), keys, values, mask


def natively(queries, keys, values, mask):
    return panel_attention(queries, panels_of((keys, values)), mask)


def in_xla(queries, keys, values, mask):
    keys, values = (one.swapaxes(1, 2).astype(jnp.bfloat16) for one in (keys, values))
    return xla_attention(queries, keys, values, mask.dense(keys.shape[2]), None)


@pytest.mark.parametrize("sizes", [(1, 1, 16), (31, 100, 64), (9, 67, 42)])
def test_it_equals_xla_and_a_query_does_not_depend_on_the_others(sizes):
    queries, keys, values, mask = given = inputs(*sizes)
    ours = jax.jit(natively)(*given)
    np.testing.assert_allclose(ours, jax.jit(in_xla)(*given), atol=0.02)
    alone = jax.jit(natively)(queries[:, -1:], keys, values, mask.replace(real=mask.real[:, -1:]))
    np.testing.assert_array_equal(alone, ours[:, -1:])


def test_a_nan_shows_in_its_own_row_alone():
    for spoilt in (1, 2):
        given = inputs(9, 67, 42)
        given[spoilt][1, 0] = np.nan
        assert np.isnan(jax.jit(natively)(*given)).any((1, 2, 3)).tolist() == [False, True, False]


def test_its_gradients_are_xlas():
    def gradients(attend):
        return jax.jit(jax.grad(lambda *given: (attend(*given) ** 2).sum(), (0, 1, 2)))

    given = inputs(9, 67, 42)
    for ours, theirs in zip(gradients(natively)(*given), gradients(in_xla)(*given), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.03)
