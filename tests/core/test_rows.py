import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from specjax.core import row_state, rows


@pytest.mark.parametrize("dtype", [np.int32, np.float32, bool])
@pytest.mark.parametrize(
    ("shape", "index"), [((3, 7), (3,)), ((3, 7), (3, 9)), ((3, 7, 2), (3, 4))]
)
def test_a_tpus_selection_equals_the_gather(shape, index, dtype):
    draw = np.random.default_rng(0)
    array, index = draw.integers(-3, 3, shape).astype(dtype), draw.integers(0, 7, index)
    if dtype == np.float32:
        array[:, 1], array[:, 2] = np.nan, -np.inf
    selected = rows._selected(array, index)
    assert selected.dtype == dtype
    np.testing.assert_array_equal(selected, [row[at] for row, at in zip(array, index, strict=True)])


class Pooled(struct.PyTreeNode):
    """Its rows have no axis of their own, so only it can know where one goes."""

    pages: jax.Array

    def insert(self, one, row):
        return Pooled(self.pages.at[row::3].set(one.pages[::3]))

    def snapshot(self, row, slots):
        return self.pages[row::3][:slots].tolist()


def test_a_state_inserts_and_snapshots_itself_and_bare_arrays_go_by_their_shapes():
    def state(value, batch):
        bare = [jnp.full((2, batch), value), jnp.full(4, value)]  # Rows second; and shared.
        return {"own": Pooled(jnp.full(6, value)), "bare": bare, "nothing": None}

    batch = row_state.insert(state(0, 3), state(1, 1), jnp.int32(1))
    assert batch["own"].pages.tolist() == [0, 1, 0, 0, 1, 0]
    assert [one.tolist() for one in batch["bare"]] == [[[0, 1, 0]] * 2, [0] * 4]
    assert row_state.snapshots(batch, 1, 2) == [[1, 1]]
