"""Faults and layouts of folders. tests/reference checks the values against transformers."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import specjax
from specjax import InputError, load_model
from specjax.checkpoints import loading, open_checkpoint
from specjax.checkpoints.chat import Chat
from specjax.families import HFConfig
from specjax.families.family import find_family
from specjax.models import RopeScaling
from tests.toys import on_mesh, same_weights, sentencepiece_model

LLAMA = {
    "model_type": "llama",
    "vocab_size": 12,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
T5 = {
    "model_type": "t5",
    "vocab_size": 12,
    "d_model": 512,
    "d_ff": 8,
    "d_kv": 4,
    "num_layers": 1,
    "num_heads": 2,
}
SHAPES = {
    "model.embed_tokens.weight": (12, 8),
    "model.norm.weight": (8,),
    "model.layers.0.input_layernorm.weight": (8,),
    "model.layers.0.post_attention_layernorm.weight": (8,),
    **{f"model.layers.0.self_attn.{name}_proj.weight": (8, 8) for name in "qkvo"},
    "model.layers.0.mlp.gate_proj.weight": (16, 8),
    "model.layers.0.mlp.up_proj.weight": (16, 8),
    "model.layers.0.mlp.down_proj.weight": (8, 16),
}
TENSORS = {
    name: np.random.default_rng(index).integers(-9, 9, shape).astype(np.float32)
    for index, (name, shape) in enumerate(SHAPES.items())
}
EMBEDDING = TENSORS["model.embed_tokens.weight"]


def parse_config(raw):
    return find_family(raw["model_type"]).parse_config(HFConfig(raw))


def save(folder, tensors=TENSORS, words=None, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**LLAMA, **config}))
    save_file(tensors, folder / "model.safetensors")
    if words:
        model = {
            "type": "WordLevel",
            "vocab": {w: i for i, w in enumerate(words)},
            "unk_token": "a",
        }
        (folder / "tokenizer.json").write_text(
            json.dumps({"version": "1.0", "added_tokens": [], "model": model})
        )
        (folder / "tokenizer_config.json").write_text(
            '{"tokenizer_class": "PreTrainedTokenizerFast"}'
        )
    return folder


@pytest.mark.parametrize("stored_dtype", [np.float16, jnp.bfloat16])
def test_split_files_of_any_float_type(tmp_path, stored_dtype):
    whole = load_model(save(tmp_path), "float32")
    (tmp_path / "model.safetensors").unlink()
    files = {name: f"model-0000{index % 2}.safetensors" for index, name in enumerate(TENSORS)}
    for file in set(files.values()):
        save_file(
            {n: t.astype(stored_dtype) for n, t in TENSORS.items() if files[n] == file},
            tmp_path / file,
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert same_weights(load_model(tmp_path, "float32"), whole)
    (tmp_path / "model-00001.safetensors").unlink()
    with pytest.raises(InputError, match=r"model-00001\.safetensors is missing"):
        load_model(tmp_path, "float32")


def test_safetensors_are_read_straight_into_shards(tmp_path):
    whole = load_model(save(tmp_path), "float32")
    split = load_model(tmp_path, "float32", partitioning=on_mesh("model=4"))
    layer = [stack[0] for stack in jax.tree.leaves(split.blocks)]
    assert same_weights(layer, jax.tree.leaves(whole.blocks))
    assert (
        split.head.weight.get_value().addressable_shards[1].data.tolist() == EMBEDDING[3:6].tolist()
    )


def test_a_stored_head_is_loaded_unless_it_is_a_copy(tmp_path):
    assert (
        load_model(save(tmp_path, {**TENSORS, "lm_head.weight": EMBEDDING}), "float32").embedding
        is None
    )
    model = load_model(save(tmp_path, {**TENSORS, "lm_head.weight": -EMBEDDING}), "float32")
    np.testing.assert_array_equal(model.head.weight.get_value(), -EMBEDDING)
    np.testing.assert_array_equal(model.embedding.weight.get_value(), EMBEDDING)


@pytest.mark.parametrize(
    ("fields", "scaled"),
    [
        ({}, True),
        ({"tie_word_embeddings": False}, False),
        ({"tie_word_embeddings": True, "scale_decoder_outputs": False}, False),
    ],
)
def test_only_the_original_t5_scales_its_output(fields, scaled):
    model = parse_config({**T5, **fields}).build(jnp.float32)
    model.final_norm.weight.set_value(jnp.ones(512))
    assert model.head_input(jnp.ones(512))[0] == pytest.approx(0.0442 if scaled else 1, abs=1e-4)


def test_rope_in_older_and_newer_spellings():
    older = parse_config(
        {**LLAMA, "rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}}
    )
    newer = {"rope_type": "linear", "factor": 2, "rope_theta": 5e5}
    assert parse_config({**LLAMA, "rope_parameters": newer}) == older
    assert (older.rope_theta, older.rope_scaling) == (5e5, RopeScaling("linear", 2))


def test_mistrals_window_holds_in_the_layers_that_its_config_names():
    mistral = {**LLAMA, "model_type": "mistral", "sliding_window": 4, "num_hidden_layers": 2}
    assert parse_config(mistral).windowed_layers is None
    kinds = ["full_attention", "sliding_attention"]
    assert parse_config({**mistral, "layer_types": kinds}).windowed_layers == (1,)


def test_no_code_from_a_checkpoint_is_run(tmp_path):
    folder, witness = save(tmp_path / "model", words="abc"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(witness)!r}, 'w')")
    template = f"{{{{ lipsum.__globals__.os.mkdir({str(witness)!r}) }}}}"
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    tokenizer["auto_map"] = {"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="chat template refused"):
        specjax.load(folder, dtype="float32").generate("a", chat=True)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="a pickle can run code"):
        specjax.load(folder, dtype="float32")
    assert not witness.exists()


def test_a_prompt_is_not_read_as_a_template(tmp_path):
    folder = save(tmp_path, words=["a", "{{ 1 + 1 }}", "2"])
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    tokenizer = open_checkpoint(folder).open_tokenizer()
    assert tokenizer.encode_chat(Chat([{"role": "user", "content": "{{ 1 + 1 }}"}])) == [1]


def test_end_tokens_come_from_the_generation_config_first(tmp_path):
    assert open_checkpoint(save(tmp_path, eos_token_id=None)).end_tokens == ()
    assert open_checkpoint(save(tmp_path)).end_tokens == (2,)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0, 5]}')
    assert open_checkpoint(tmp_path).end_tokens == (0, 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba' is not supported"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "short_factor must have"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "mish"}, "'mish'"),
        ({"head_dim": 3}, "heads of size 3"),
        ({"layer_types": ["linear_attention"]}, "'linear_attention' is not supported"),
        ({"layer_types": ["full_attention"] * 2}, "layer_types has 2 entries"),
        ({"is_causal": False}, "is_causal"),
        (T5 | {"is_causal": False}, "is_causal"),
        ({"sliding_window": 4}, "a llama has no sliding_window"),
        ({"attention_chunk_size": 4}, "attention_chunk_size"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "for each layer type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        (T5 | {"architectures": ["T5EncoderModel"]}, "T5EncoderModel, which does not"),
        ({"configuration_files": ["config.4.0.json"]}, "configuration_files"),
        ({"transformers_weights": "own.bin"}, "'own.bin' is not a safetensors file"),
        ({"transformers_weights": "../own.safetensors"}, "outside its folder"),
        ({"tensors": {**TENSORS, "embed_tokens.weight": -EMBEDDING}}, "one weight for both"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "model code of its own"),
        ({"model_type": "gpt2", "n_embd": 8, "num_attention_heads": 3}, "among 3 heads"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"rope_scaling": "linear"}, "rope_scaling must be of type dict"),
        (T5 | {"decoder_start_token_id": 99}, "99 is outside"),
        ({"hidden_size": None}, "hidden_size must be"),
        ({"intermediate_size": 32}, "calls for floats of shape"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        (
            {
                "tie_word_embeddings": False,
                "tensors": {
                    n.replace("model.embed_tokens", "lm_head"): t for n, t in TENSORS.items()
                },
            },
            "lacks the tensor embed_tokens.weight",
        ),
        ({"tensors": {**TENSORS, "model.layers.0.q_norm.weight": EMBEDDING}}, "q_norm"),
    ],
)
def test_what_cannot_be_run_rightly_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_model(save(tmp_path, **changes), "float32")


def test_an_adapter_is_refused_beside_weights_or_alone_in_a_target_or_a_draft(tmp_path):
    plain, both, alone = save(tmp_path / "plain"), save(tmp_path / "both"), tmp_path / "alone"
    alone.mkdir()
    for folder in (both, alone):
        (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
        for pair in ([folder], [plain, folder]):
            with pytest.raises(InputError, match=r"holds an adapter .*merge_and_unload"):
                specjax.load(*pair)


@pytest.mark.parametrize("named", ["own.safetensors", "own.safetensors.index.json"])
def test_the_weights_that_the_config_names_win(tmp_path, named):
    save_file({name: -one for name, one in TENSORS.items()}, tmp_path / "own.safetensors")
    (tmp_path / "own.safetensors.index.json").write_text('{"weight_map": {"": "own.safetensors"}}')
    model = load_model(save(tmp_path, transformers_weights=named), "float32")
    np.testing.assert_array_equal(model.head.weight.get_value(), -EMBEDDING)


def test_t5s_encoder_may_not_have_an_embedding_of_its_own(tmp_path):
    tables = {"shared.weight": EMBEDDING, "encoder.embed_tokens.weight": -EMBEDDING}
    with pytest.raises(InputError, match=r"shared\.weight .* encoder\.embed_tokens.* differ"):
        load_model(save(tmp_path, tables, **T5), "float32")


WIDE = LLAMA | {"hidden_size": 128, "num_attention_heads": 64}
GPT2 = {"model_type": "gpt2", "vocab_size": 12, "n_embd": 8, "n_layer": 1, "n_head": 2}
LLAMA3 = {"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (WIDE, {"kv_heads": 64, "context_length": 2048}),
        (WIDE | {"model_type": "qwen2"}, {"kv_heads": 32, "context_length": 32768}),
        (WIDE | {"model_type": "qwen2", "num_key_value_heads": None}, {"kv_heads": 64}),
        (WIDE | {"model_type": "mistral"}, {"kv_heads": 8, "context_length": 131072}),
        (LLAMA | {"model_type": "qwen2", "attention_bias": True}, {"output_bias": False}),
        (LLAMA | {"sliding_window": 2048}, {"window": None}),
        (LLAMA | {"sliding_window": 4, "use_sliding_window": False}, {"window": None}),
        (LLAMA | {"rope_scaling": LLAMA3}, {"rope_scaling": RopeScaling("llama3", 8, 1, 4, 2048)}),
        (GPT2 | {"num_attention_heads": 4}, {"heads": 4}),
        (T5 | {"num_attention_heads": 4, "head_dim": 2}, {"heads": 4, "head_size": 2}),
        (T5 | {"feed_forward_proj": "gelu", "is_gated_act": True}, {"gated": True}),
    ],
)
def test_each_familys_defaults_and_other_names_for_its_fields(raw, expected):
    assert expected.items() <= vars(parse_config(raw)).items()


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_cut_off_weights_file(tmp_path, kept):
    file = save(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match="cut off"):
        load_model(tmp_path, "float32")


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("nobody/no-such-model", "float32", "unknown model 'nobody/no-such-model'"),
        ("not a name", "float32", "unknown model"),
        ("x" * 300, "float32", "unknown model"),
        ("./missing", "float32", "does not exist"),
        ("random:t5-tin", "float32", "Did you mean t5-tiny"),
        ("random:t5-tiny:x", "float32", "seed"),
        ("random:t5-tiny", "float16", "overflow in float16"),
        ("random:gpt2-tiny", "int8", "bfloat16 or float32"),
    ],
)
def test_bad_names_and_types(name, dtype, message):
    with pytest.raises(InputError, match=message):
        load_model(name, dtype)


def test_a_pair_beyond_memory_is_refused_before_any_weight_is_made(monkeypatch):
    monkeypatch.setattr("specjax.system.machine.free_memory", lambda mesh: 24e9)
    monkeypatch.setattr(loading, "fill", lambda *_: pytest.fail("weights were made"))
    with pytest.raises(InputError, match=r"28\.0 GB, too much for the 24\.0 GB"):
        specjax.load("random:t5-xxl", "random:t5-xl", draft_quantize="none")
    with pytest.raises(InputError, match=r"25\.1 GB"):  # With the draft in int8.
        specjax.load("random:t5-xxl", "random:t5-xl")


def test_random_weights_follow_their_seed():
    default, zero, one = (load_model(f"random:gpt2-tiny{s}", "float32") for s in ("", ":0", ":1"))
    assert same_weights(default, zero)
    assert not same_weights(zero, one)


def test_tokenizers_must_agree_but_vocabularies_may_be_padded(tmp_path):
    target = save(tmp_path / "target", words="abc")
    wider = {**TENSORS, "model.embed_tokens.weight": np.tile(EMBEDDING, (2, 1))}
    engine = specjax.load(
        target, save(tmp_path / "padded", wider, "abc", vocab_size=24), dtype="float32"
    )
    assert engine.drafter.inner.predictor.model.vocab_size == 24
    with pytest.raises(InputError, match="no chat template"):
        engine.generate("a", chat=True)
    with pytest.raises(InputError, match=r"tokenizers of .* differ \(id 1 is 'b' in one and 'c'"):
        specjax.load(target, save(tmp_path / "other", words="acb"), dtype="float32")


def test_a_named_tokenizer_file_is_the_one_used_and_hides_no_mismatch(tmp_path):
    target, other = save(tmp_path / "target", words="abc"), save(tmp_path / "other", words="acb")
    named = shutil.copy(other / "tokenizer.json", target / "named.json")
    assert specjax.load(target, tokenizer=named, dtype="float32").tokenizer.encode("b") == [2]
    with pytest.raises(InputError, match="differ"):
        specjax.load(target, other, tokenizer=named, dtype="float32")


def test_a_folders_own_tokenizer_file_brings_its_chat_template(tmp_path):
    template = "{{ 'c' if messages[0].content == 'a' else messages[0].content }}"
    (save(tmp_path, words="abc") / "chat_template.jinja").write_text(template)
    engine = specjax.load(tmp_path, tokenizer=tmp_path / "tokenizer.json", dtype="float32")
    engine.save(tmp_path / "saved")
    for one in (engine, specjax.load(tmp_path / "saved", dtype="float32")):
        assert one.tokenizer.encode_chat(Chat([{"role": "user", "content": "a"}])) == [2]


def test_a_lone_sentencepiece_model(tmp_path):
    sentencepiece_model(tmp_path, model_type="char")
    source, prefix = (
        specjax.load(
            f"random:{name}-tiny", tokenizer=tmp_path / "sp.model", dtype="float32"
        ).tokenizer
        for name in ("t5", "llama")
    )
    assert (source.encode("a")[-1], prefix.encode("a")[0]) == (2, 1)
    assert source.decode([*source.encode("b a"), 200]) == "b a"


def test_without_a_tokenizer_only_ids_are_taken(tmp_path):
    engine = specjax.load(save(tmp_path), dtype="float32")
    assert engine.encode([specjax.Request([3, 4])])[0].prompt == [3, 4]
    with pytest.raises(InputError, match="no tokenizer"):
        engine.generate("text")
