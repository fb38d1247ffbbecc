"""Against checkpoints and outputs that T5X itself wrote."""

import shutil

import numpy as np
import pytest
from flax import traverse_util

import specjax
from specjax import InputError, load_model, t5x
from specjax.checkpoints import open_t5x_params
from specjax.core import Tokens
from tests.toys import T5X, same_weights, teacher_forced

EXPECTED = dict(np.load(T5X / "expected.npz"))
PARAMS = dict(np.load(T5X / "params.npz"))


def as_tokens(name):
    return Tokens(EXPECTED[name].astype(np.int32), (EXPECTED[name] > 0).sum(1, dtype=np.int32))


@pytest.mark.parametrize("folder", ["legacy/checkpoint_0", "orbax/checkpoint_0", "orbax"])
def test_both_layouts_give_t5xs_logits_and_greedy_tokens(folder):
    plain = specjax.load(T5X / folder, dtype="float32")
    targets = as_tokens("decoder_target_tokens")
    logits = teacher_forced(plain.target, as_tokens("encoder_input_tokens"), targets)
    np.testing.assert_allclose(logits[targets.mask], EXPECTED["logits"][targets.mask], atol=1e-4)
    for engine in (plain, specjax.load(T5X / folder, T5X / "legacy", dtype="float32")):
        np.testing.assert_array_equal(
            t5x.predict_batch(engine, EXPECTED), EXPECTED["greedy_tokens"]
        )


def test_a_parameter_tree_and_a_batch_in_memory():
    tree = traverse_util.unflatten_dict(PARAMS, sep="/")
    noise = np.random.default_rng(0).normal
    draft = {name: array * noise(1, 0.2, array.shape) for name, array in PARAMS.items()}
    batch = EXPECTED | {
        "encoder_input_tokens": EXPECTED["encoder_input_tokens"] * [[1], [0], [1], [1]]
    }
    for model in ({"params": tree}, t5x.load(tree, draft)):
        np.testing.assert_array_equal(
            t5x.predict_batch(model, batch), EXPECTED["greedy_tokens"] * [[1], [0], [1], [1]]
        )
    with pytest.raises(InputError, match="packed"):
        t5x.predict_batch(tree, batch | {"encoder_segment_ids": np.array([[1, 2]])})
    with pytest.raises(InputError, match="needs encoder_input_tokens"):
        t5x.predict_batch(tree, {"inputs": batch["encoder_input_tokens"]})


def test_the_shape_of_t5_1_0_is_told_from_its_arrays():
    kept = (name for name in PARAMS if "wi_1" not in name and "logits_dense" not in name)
    config = open_t5x_params({name.replace("wi_0", "wi"): PARAMS[name] for name in kept}).config
    assert (config.tied, config.scale_output, config.gated) == (True, True, False)
    assert (config.activation, config.heads, config.head_size) == ("relu", 4, 8)


@pytest.mark.parametrize(
    "name", ["decoder/logits_dense/kernel", "encoder/layers_1/mlp/wi_1/kernel"]
)
def test_a_missing_or_misshapen_array_is_named(name):
    dotted = name.replace("/", ".")
    with pytest.raises(InputError, match=f"lacks the array {dotted}"):
        open_t5x_params({key: array for key, array in PARAMS.items() if key != name})
    with pytest.raises(InputError, match=f"{dotted} .* has the shape"):
        open_t5x_params(PARAMS | {name: PARAMS[name].T})


@pytest.mark.parametrize("lost", [".zarray", "0.0"])
def test_a_file_lost_in_copying_is_not_read_as_zeros(tmp_path, lost):
    folder = shutil.copytree(T5X / "legacy/checkpoint_0", tmp_path / "copy")
    assert same_weights(
        load_model(folder, "float32"), load_model(open_t5x_params(PARAMS), "float32")
    )
    (folder / "target.token_embedder.embedding" / lost).unlink()
    with pytest.raises(InputError, match=r"token_embedder\.embedding .* is missing or damaged"):
        load_model(folder, "float32")
