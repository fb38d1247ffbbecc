import json

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import specjax
from specjax import InputError, load_model, save_model
from specjax.checkpoints import ByteTokenizer, open_checkpoint
from specjax.models import RopeScaling
from tests.toys import on_mesh, same_weights, tiny, variant


def test_a_saved_model_opens_whole_here_and_in_orbax(tmp_path):
    model = variant("llama", rope_scaling=RopeScaling("linear", 2), window=4, windowed_layers=(1,))
    save_model(model, tmp_path, ByteTokenizer(), [1, 7])
    engine = specjax.load(tmp_path, dtype="float32")
    assert (engine.target.config, engine.end_tokens) == (model.config, (1, 7))
    assert same_weights(engine.target, model)
    assert engine.tokenizer.encode("a") == [100]
    restored = ocp.StandardCheckpointer().restore(tmp_path / "weights")
    np.testing.assert_array_equal(restored["head.weight"], model.head.weight.get_value())
    with pytest.raises(InputError, match="not empty"):
        save_model(model, tmp_path, None, [])


@pytest.mark.usefixtures("library")
def test_packed_weights_are_saved_plain(tmp_path):
    save_model(tiny("gpt2", "bfloat16", "native"), tmp_path, None, [])
    assert same_weights(load_model(tmp_path, kernel="xla"), tiny("gpt2", "bfloat16", "xla"))


def test_a_model_saved_on_one_mesh_opens_on_any(tmp_path):
    save_model(
        load_model("random:t5-tiny", "float32", partitioning=on_mesh("data=2,model=4")),
        tmp_path,
        None,
        [],
    )
    assert same_weights(load_model(tmp_path, "float32"), tiny("t5"))
    saved, made = (
        load_model(name, "float32", partitioning=on_mesh("model=8"))
        for name in (tmp_path, "random:t5-tiny")
    )
    assert same_weights(saved, made)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.sharding == b.sharding, saved, made))


def test_a_later_format_and_a_missing_array_are_refused(tmp_path):
    save_model(tiny("llama"), tmp_path, None, [])
    index = json.loads((tmp_path / "specjax.json").read_text())
    for changes, message in [
        ({"format_version": 2}, "format version 2; this specjax reads 1"),
        ({"config": index["config"] | {"layers": 3}}, r"lacks the array blocks\.2\."),
        ({"family": "mamba"}, "cannot read"),
    ]:
        (tmp_path / "specjax.json").write_text(json.dumps(index | changes))
        with pytest.raises(InputError, match=message):
            open_checkpoint(tmp_path)
