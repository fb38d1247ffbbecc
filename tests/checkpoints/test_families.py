"""The manual's Qwen3, which is added from outside the package, and the faults of a family."""

import dataclasses
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import specjax
from specjax import InputError, families, load_model
from specjax.checkpoints import open_checkpoint
from specjax.checkpoints.families import config_from_json, config_to_json
from specjax.core import Tokens
from specjax.families import family as registry
from specjax.models import SHAPES, LlamaConfig
from tests import toys

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/models.md").read_text()
(QWEN3_PY,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)

VOCAB, WIDTH, MLP, LAYERS, HEADS, KV_HEADS, HEAD = 40, 32, 48, 2, 4, 2, 16
THETA, EPSILON = 100.0, 1e-6
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": MLP,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "rope_theta": THETA,
}
PROMPT = [5, 31, 7, 7, 22, 13, 39]
thorough = pytest.mark.thorough


def random_tensors():
    in_a_layer = {
        "input_layernorm": (WIDTH,),
        "self_attn.q_proj": (HEADS * HEAD, WIDTH),
        "self_attn.k_proj": (KV_HEADS * HEAD, WIDTH),
        "self_attn.v_proj": (KV_HEADS * HEAD, WIDTH),
        "self_attn.q_norm": (HEAD,),
        "self_attn.k_norm": (HEAD,),
        "self_attn.o_proj": (WIDTH, HEADS * HEAD),
        "post_attention_layernorm": (WIDTH,),
        "mlp.gate_proj": (MLP, WIDTH),
        "mlp.up_proj": (MLP, WIDTH),
        "mlp.down_proj": (WIDTH, MLP),
    }
    shapes = {f"model.layers.{i}.{n}": s for i in range(LAYERS) for n, s in in_a_layer.items()}
    shapes |= {"model.embed_tokens": (VOCAB, WIDTH), "model.norm": (WIDTH,)}
    shapes |= {"lm_head": (VOCAB, WIDTH)}
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(*((1, 0.3) if len(shape) == 1 else (0, shape[1] ** -0.5)), shape)
        for name, shape in shapes.items()
    }


TENSORS = random_tensors()


def numpy_logits(ids):
    """Qwen3's logits [T, V] after each of `ids`."""

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * TENSORS[name]

    def rope(x):  # [T, heads, HEAD]
        angles = np.arange(len(ids))[:, None, None] * THETA ** -(np.arange(0, HEAD, 2) / HEAD)
        turned = (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = TENSORS["model.embed_tokens"][ids]
    for at in (f"model.layers.{layer}" for layer in range(LAYERS)):
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = (
            (h @ TENSORS[f"{at}.self_attn.{name}_proj"].T).reshape(len(ids), -1, HEAD)
            for name in "qkv"
        )
        q, k = rope(norm(q, f"{at}.self_attn.q_norm")), rope(norm(k, f"{at}.self_attn.k_norm"))
        k, v = (one.repeat(HEADS // KV_HEADS, axis=1) for one in (k, v))
        weights = np.tril(np.exp(np.einsum("nhd,thd->hnt", q, k) / np.sqrt(HEAD)))
        mixed = np.einsum("hnt,thd->nhd", weights / weights.sum(-1, keepdims=True), v)
        x = x + mixed.reshape(len(ids), -1) @ TENSORS[f"{at}.self_attn.o_proj"].T
        h = norm(x, f"{at}.post_attention_layernorm")
        gate, up = (h @ TENSORS[f"{at}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ TENSORS[f"{at}.mlp.down_proj"].T
    return norm(x, "model.norm") @ TENSORS["lm_head"].T


@jax.jit
def our_logits(model):
    output, _ = model.extend(model.empty_cache(1, len(PROMPT)), Tokens.of([PROMPT]))
    return output.logits[0]


def write(folder, tensors=TENSORS, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    stored = {f"{name}.weight": one.astype(np.float32) for name, one in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    return folder


@pytest.fixture(autouse=True)
def _registry_is_restored(monkeypatch):
    others = {name: one for name, one in registry._FAMILIES.items() if name != "qwen3"}
    monkeypatch.setattr(registry, "_FAMILIES", others)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def qwen3():
    exec(QWEN3_PY, {"__name__": __name__})
    return registry.find_family("qwen3")


@pytest.mark.usefixtures("qwen3")
@pytest.mark.parametrize(
    ("kernel", "mesh"),
    [
        ("auto", None),
        ("native", None),
        pytest.param("xla", None, marks=thorough),
        pytest.param("auto", "model=4", marks=thorough),
        pytest.param("pallas", "model=2", marks=thorough),
    ],
)
def test_the_example_has_the_logits_of_numpy(tmp_path, request, kernel, mesh):
    native = kernel == "native" and request.getfixturevalue("library")
    model = load_model(
        write(tmp_path), "bfloat16" if native else "float32", kernel, toys.on_mesh(mesh)
    )
    np.testing.assert_allclose(
        our_logits(model), numpy_logits(PROMPT), atol=0.05 if native else 1e-4
    )


@pytest.mark.usefixtures("qwen3")
@pytest.mark.parametrize("mesh", [None, pytest.param("model=2", marks=thorough)])
def test_the_example_speculates_exactly_and_is_saved(tmp_path, mesh):
    target = write(tmp_path / "target")
    first_layer = {name: one for name, one in TENSORS.items() if ".layers.1." not in name}
    draft = write(tmp_path / "draft", first_layer, num_hidden_layers=1)
    plain = list(PROMPT)
    for _ in range(24):
        plain.append(int(numpy_logits(plain)[-1].argmax()))

    engine = specjax.load(target, draft, k=3, dtype="float32", mesh=mesh)
    (result,) = engine.generate([PROMPT], max_new_tokens=24)
    assert result.tokens == plain[len(PROMPT) :]
    assert 0 < result.accepted < result.drafted

    engine.save(tmp_path / "saved")
    assert toys.same_weights(
        load_model(tmp_path / "saved", "float32"), load_model(target, "float32")
    )
    del registry._FAMILIES["qwen3"]
    with pytest.raises(InputError, match=r"'qwen3' is not supported.*families\.register"):
        load_model(tmp_path / "saved")


@thorough
def test_the_examples_command_runs_and_gives_plain_decodings_text(tmp_path):
    (tmp_path / "qwen3.py").write_text(QWEN3_PY)
    module, command = re.search(r"^    SPECJAX_FAMILIES=(\S+) (.*)", MANUAL, re.MULTILINE).groups()
    speculative, plain = (
        subprocess.check_output(
            [sys.executable, "-P", "-m", *shlex.split(one), "--max-new-tokens=64"],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT), "SPECJAX_FAMILIES": module},
        )
        for one in (command, re.sub(r"--draft \S+", "", command))
    )
    assert speculative.strip()
    assert speculative == plain


def test_only_the_user_can_name_a_module_to_import(tmp_path, monkeypatch):
    (write(tmp_path) / "qwen3.py").write_text(QWEN3_PY)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"'qwen3' is not supported.*SPECJAX_FAMILIES"):
        open_checkpoint(tmp_path)
    assert "qwen3" not in sys.modules
    monkeypatch.setenv("SPECJAX_FAMILIES", "json, qwen3")
    assert type(open_checkpoint(tmp_path).config) is sys.modules.pop("qwen3").Qwen3Config


@pytest.mark.parametrize(
    ("value", "message"),
    [("no_such_family", "cannot import"), ("qwen3.py", "not paths"), ("./qwen3", "not paths")],
)
def test_a_module_that_cannot_be_imported(monkeypatch, value, message):
    monkeypatch.setenv("SPECJAX_FAMILIES", value)
    with pytest.raises(InputError, match=message):
        open_checkpoint("random:llama-tiny")


def test_layers_with_one_name_are_read_from_a_fused_tensor_in_their_order(tmp_path, qwen3):
    order = {"value": "v", "query": "q", "key": "k"}  # Their sizes differ.
    fused = {f"blocks.{{layer}}.attention.{name}": "layers.{layer}.vqk" for name in order}
    rest = {ours: theirs for ours, theirs in qwen3.tensor_names.items() if ours not in fused}
    families.register(dataclasses.replace(qwen3, model_type="fused", tensor_names=fused | rest))
    tensors = dict(TENSORS)
    for at in (f"model.layers.{layer}" for layer in range(LAYERS)):
        parts = [tensors.pop(f"{at}.self_attn.{letter}_proj") for letter in order.values()]
        tensors[f"{at}.vqk"] = np.concatenate(parts)
    assert toys.same_weights(
        load_model(write(tmp_path / "fused", tensors, model_type="fused"), "float32"),
        load_model(write(tmp_path / "apart"), "float32"),
    )


def test_a_family_may_accept_what_is_otherwise_refused(tmp_path, qwen3):
    folder = write(
        tmp_path, TENSORS | {"vision.patch": np.ones(2)}, auto_map={"AutoModelForCausalLM": "a.B"}
    )
    with pytest.raises(InputError, match="model code of its own"):
        open_checkpoint(folder)
    qwen3 = families.register(dataclasses.replace(qwen3, allows_auto_map=True))
    with pytest.raises(InputError, match=r"no place for, such as vision\.patch"):
        open_checkpoint(folder).open_weights()
    families.register(dataclasses.replace(qwen3, ignored_tensors=r"^vision\."))
    assert open_checkpoint(folder).open_weights()[0].layers == LAYERS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_kind": "audio"}, "takes audio as its input"),
        ({"tensor_names": families.LLAMA.tensor_names}, r"lacks 'blocks\.\{layer\}.*_norm'"),
        ({"read_config": families.LLAMA.read_config}, "must return its config_class"),
    ],
)
def test_a_faulty_family_is_refused_by_name(tmp_path, qwen3, changes, message):
    def register_and_load():
        families.register(dataclasses.replace(qwen3, **changes))
        load_model(write(tmp_path), "float32")

    with pytest.raises(InputError, match=message):
        register_and_load()


def test_a_config_is_stored_under_the_first_family_of_its_own_class(qwen3):
    firsts = dict.fromkeys(("chinchilla", "smollm3", "phi3"), "llama") | {"gemma3": "gemma2"}
    for name, config in registry.random_shapes().items():
        stored = json.loads(json.dumps(config_to_json(config)))
        family = name.removeprefix("distil-").partition("-")[0]
        assert stored["family"] == firsts.get(family, family)
        assert config_from_json(**stored) == config

    class Unregistered(LlamaConfig):
        pass

    with pytest.raises(InputError, match="no family has the config class Unregistered"):
        config_to_json(Unregistered(**vars(SHAPES["llama-tiny"])))
