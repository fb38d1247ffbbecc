"""Against transformers on torch, in float32."""

import functools
import json

import jax
import numpy as np
import pytest

import specjax
from specjax.checkpoints.chat import Chat
from specjax.core import Tokens
from specjax.families import family as registry
from specjax.models import SHAPES
from tests import toys
from tests.checkpoints.test_families import QWEN3_PY
from tests.toys import teacher_forced

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
torch.set_num_threads(1)  # Its threads spin while they wait, which is ruinous on a busy machine.

NEW_TOKENS = 24
TEXTS = [
    "translate English to German: The house by the lake was sold in March.",
    "Once upon a time",
    "summarize: The council met on Tuesday and agreed, after a long debate, to close the old "
    "bridge for repairs. Buses will take another route until the end of the year.",
]


def load_reference(name):
    config = transformers.AutoConfig.from_pretrained(name)
    kind = (
        transformers.AutoModelForSeq2SeqLM
        if config.is_encoder_decoder
        else transformers.AutoModelForCausalLM
    )
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def generate(reference, prompt, new_tokens=NEW_TOKENS, **settings):
    """Greedy tokens, and the logits before each."""
    ids = torch.tensor([prompt])
    result = reference.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )
    return result.sequences[0, -len(result.logits) :].tolist(), torch.cat(result.logits).numpy()


def assert_same_logits(model, prompts, expected):
    tokens = Tokens.of([tokens for tokens, _ in expected])
    ours = np.asarray(teacher_forced(model, Tokens.of(prompts), tokens))
    for row, (_, logits) in zip(ours, expected, strict=True):
        np.testing.assert_allclose(row[: len(logits)], logits, atol=2e-5 * np.abs(logits).max())


@pytest.mark.parametrize(
    "name",
    [
        "google-t5/t5-small",
        "google/flan-t5-small",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
    ],
)
def test_real_models(name):
    reference, engine = load_reference(name), specjax.load(name, dtype="float32")
    if "gpt2" in name:  # On some processors, torch's own rounding takes most of the tolerance.
        reference = reference.double()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer(text).input_ids for text in TEXTS]
    expected = [generate(reference, prompt) for prompt in prompts]
    assert_same_logits(engine.target, prompts, expected)

    draft = toys.perturbed(engine.target, 0.08)
    for k, batch_size in [(0, 1), (1, 3), (4, 1), (7, 3)]:
        drafter = toys.drafting(draft, k) if k else None
        complete = functools.partial(
            engine.replace(drafter=drafter, batch_size=batch_size).generate,
            TEXTS,
            max_new_tokens=NEW_TOKENS,
        )
        results = complete()
        assert [result.tokens for result in results] == [tokens for tokens, _ in expected]
        for result in results:
            assert result.text == tokenizer.decode(
                result.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
    assert 0 < sum(r.accepted for r in results) < sum(r.drafted for r in results)
    penalised = [generate(reference, prompt, repetition_penalty=1.5)[0] for prompt in prompts]
    assert [result.tokens for result in complete(repetition_penalty=1.5)] == penalised
    jax.clear_caches()


def test_the_chat_template():
    name, messages = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [{"role": "user", "content": "{{ 1 }} hi"}],
    )
    expected = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert (
        specjax.checkpoints.open_checkpoint(name).open_tokenizer().encode_chat(Chat(messages))
        == expected["input_ids"]
    )


LLAMA = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": None,
}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
T5 = {
    "vocab_size": 99,
    "d_model": 32,
    "d_kv": 12,
    "d_ff": 48,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
    "eos_token_id": None,
}
NEWER = LLAMA | {"pad_token_id": None, "bos_token_id": None}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "rope_theta": 1e3,
    "original_max_position_embeddings": 96,
}
GEMMA = NEWER | {"head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 7}
GEMMA3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
    },
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 4.0], "long_factor": [9.0] * 3}
OPTIONS = {
    "qwen3-yarn-window": (
        "qwen3",
        NEWER
        | {"head_dim": 16, "attention_bias": True, "rope_parameters": YARN}
        | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "yarn-options": (
        "llama",
        LLAMA
        | {"head_dim": 16}
        | {
            "rope_parameters": YARN
            | {
                "truncate": False,
                "beta_fast": 8,
                "beta_slow": 2,
                "mscale": 2.0,
                "mscale_all_dim": 0.5,
            }
        },
    ),
    "smollm3": (
        "smollm3",
        NEWER | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6},
    ),
    "gemma2": (
        "gemma2",
        GEMMA
        | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, "attention_bias": True},
    ),
    "gemma3-text": ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3", {"text_config": GEMMA3, "vision_config": VISION}),
    "phi3": (
        "phi3",
        NEWER
        | {"sliding_window": 7, "original_max_position_embeddings": 512}
        | {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75}},
    ),
    "llama3-rope": (
        "llama",
        LLAMA
        | {"rope_parameters": {"rope_type": "llama3", "factor": 8.0, "rope_theta": 1e3, **LLAMA3}},
    ),
    "linear-rope": (
        "llama",
        LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}},
    ),
    "tied-biased-wide-heads": (
        "llama",
        LLAMA
        | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 16},
    ),
    "qwen2": ("qwen2", LLAMA),
    "qwen2-window": (
        "qwen2",
        LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "the-manuals-qwen3": ("qwen3", LLAMA | {"head_dim": 16}),
    "mistral-window": ("mistral", LLAMA | {"sliding_window": 4}),
    "t5": ("t5", T5 | {"num_decoder_layers": 1}),
    "t5-v1.1": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "gpt2-untied": (
        "gpt2",
        {
            "vocab_size": 99,
            "n_embd": 32,
            "n_layer": 2,
            "n_head": 2,
            "tie_word_embeddings": False,
            "eos_token_id": None,
        },
    ),
}


def save_tiny(folder, family, fields):
    kind = (
        transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **fields))
    with torch.no_grad():  # Large enough that positions and biases move the logits.
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="20KB")


@pytest.mark.parametrize("option", OPTIONS)
def test_tiny_models_saved_by_transformers(tmp_path, monkeypatch, option):
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
    if option == "the-manuals-qwen3":
        exec(QWEN3_PY, {"__name__": __name__})
    save_tiny(tmp_path, *OPTIONS[option])
    assert (tmp_path / "model.safetensors.index.json").exists()

    prompts = [[3 + at * 7 % 90 for at in range(length)] for length in (150, 2)]
    expected = [generate(load_reference(tmp_path), prompt, 140) for prompt in prompts]
    engine = specjax.load(tmp_path, dtype="float32")
    assert_same_logits(engine.target, prompts, expected)
    engine = engine.replace(drafter=toys.drafting(toys.perturbed(engine.target), 3))
    assert [r.tokens for r in engine.generate(prompts, max_new_tokens=140)] == [
        tokens for tokens, _ in expected
    ]


@pytest.mark.parametrize("option", [one for one in OPTIONS if one != "the-manuals-qwen3"])
def test_an_exported_model_gives_our_logits_in_transformers(tmp_path, option):
    save_tiny(tmp_path / "first", *OPTIONS[option])
    engine = specjax.load(tmp_path / "first", dtype="float32")
    engine.save(tmp_path / "saved")
    reference = load_reference(specjax.export(tmp_path / "saved", tmp_path / "exported"))
    prompt = [3 + at * 7 % 90 for at in range(150)]
    assert_same_logits(engine.target, [prompt], [generate(reference, prompt, 20)])


def test_an_exported_phi3_keeps_the_long_context_that_specjax_does_not_run(tmp_path):
    family, fields = OPTIONS["phi3"]
    save_tiny(tmp_path / "first", family, fields | {"original_max_position_embeddings": 32})
    specjax.export(tmp_path / "first", tmp_path / "exported")
    first, again = (load_reference(tmp_path / name) for name in ("first", "exported"))
    assert again.config.max_position_embeddings == first.config.max_position_embeddings
    prompt = list(range(3, 63))
    np.testing.assert_allclose(
        generate(again, prompt, 2)[1], generate(first, prompt, 2)[1], atol=1e-4
    )


@pytest.mark.parametrize("name", ["google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_so_does_a_distilled_one_with_its_tokenizer(tmp_path, name):
    settings = specjax.Settings(max_new_tokens=4)
    specjax.train(name, TEXTS, tmp_path / "small", layers=(0, 3), steps=1, settings=settings)
    exported = specjax.export(tmp_path / "small", tmp_path / "exported")
    engine = specjax.load(tmp_path / "small", dtype="float32")
    prompt = transformers.AutoTokenizer.from_pretrained(exported)(TEXTS[0]).input_ids
    assert prompt == engine.tokenizer.encode(TEXTS[0])
    expected = generate(load_reference(exported), prompt)
    assert_same_logits(engine.target, [prompt], [expected])
    assert engine.generate(TEXTS[0], max_new_tokens=NEW_TOKENS).tokens == expected[0]


@pytest.mark.parametrize(
    ("option", "edits"),
    [
        ("t5-v1.1", {"feed_forward_proj": "gelu", "dense_act_fn": "gelu", "is_gated_act": True}),
        ("t5", {"num_attention_heads": 2, "num_heads": 1, "dense_act_fn": "gelu_fast"}),
        ("gpt2-untied", {"num_attention_heads": 4}),
        ("llama3-rope", {"original_max_position_embeddings": 16}),
        ("qwen2", {"attention_bias": True, "mlp_bias": True}),
        ("gemma2", {"layer_types": None, "attn_logit_softcapping": None, "hidden_act": "relu"}),
        (
            "gemma3-text",
            {"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 2}
            | {
                "rope_local_base_freq": 20.0,
                "rope_scaling": {"rope_type": "linear", "factor": 4.0},
            },
        ),
        (
            "phi3",
            {"rope_parameters": None, "partial_rotary_factor": 0.75}
            | {"rope_scaling": {"type": "su", "short_factor": [2.0] * 3, "long_factor": [9.0] * 3}},
        ),
        ("smollm3", {"no_rope_layers": [0, 1], "layer_types": None, "rope_parameters": None}),
    ],
)
def test_fields_that_override_others_or_that_a_family_ignores(tmp_path, option, edits):
    save_tiny(tmp_path, *OPTIONS[option])
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edits))
    prompts = [list(range(3, 43))]
    expected = [generate(load_reference(tmp_path), prompts[0], 4)]
    assert_same_logits(specjax.load_model(tmp_path, "float32"), prompts, expected)


GENERATION_CONFIGS = [
    {"repetition_penalty": 1.3, "sequence_bias": [[[5], 2.0], [[5, 7], 9.0]]},
    {"no_repeat_ngram_size": 2},
    {"no_repeat_ngram_size": 3, "encoder_no_repeat_ngram_size": 1},
    {"suppress_tokens": [0, 2, 4, 6], "bad_words_ids": [[3], [1], [5, 5], [7, 7, 7], [9, 9]]},
    {"forced_bos_token_id": 8, "begin_suppress_tokens": list(range(10))},
    {"sequence_bias": [[[1], 50.0]], "min_length": 6},
    {"sequence_bias": [[[1], 50.0]], "min_length": 9, "min_new_tokens": 3},
    {"forced_eos_token_id": 1, "max_length": 9, "max_new_tokens": None, "min_new_tokens": 20},
    {
        "decoder_start_token_id": 9,
        "eos_token_id": [1, 4, 11],
        "do_sample": True,
        "temperature": 2.0,
    },
]


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_generation_config_changes_greedy_output_as_in_transformers(tmp_path, family):
    is_t5 = family == "t5"
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    fields = (T5 if is_t5 else LLAMA) | {"vocab_size": 12, "eos_token_id": 1}
    model = kind.from_config(transformers.AutoConfig.for_model(family, **fields))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path)
    prompts, outputs = [[3], [2, 5, 7, 2, 5], [9, 9, 4]], set()
    common = {"max_new_tokens": 14, "eos_token_id": 1, "decoder_start_token_id": 0}
    for own in [{}, *GENERATION_CONFIGS]:
        (tmp_path / "generation_config.json").write_text(json.dumps(common | own))
        reference, expected = load_reference(tmp_path), []
        for prompt in prompts:
            ids = torch.tensor([prompt])
            whole = reference.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False)
            expected.append(whole[0, 1 if is_t5 else len(prompt) :].tolist())
        engine = specjax.load(tmp_path, dtype="float32")
        engine = engine.replace(drafter=toys.drafting(toys.perturbed(engine.target), 3))
        assert [one.tokens for one in engine.generate(prompts)] == expected, own
        outputs.add(str(expected))
    assert len(outputs) >= len(GENERATION_CONFIGS)


def test_the_accelerator_benchmark_times_transformers_on_the_same_shapes():
    for name, kind in [("t5-xxl", "AutoModelForSeq2SeqLM"), ("llama-8b", "AutoModelForCausalLM")]:
        config = transformers.AutoConfig.for_model(**registry.written_config(SHAPES[name])[1])
        with torch.device("meta"):
            theirs = getattr(transformers, kind).from_config(config)
        # transformers may tie a head that has its own weights; a step reads it all the same.
        head = theirs.lm_head.weight
        shared = head.numel() * (head is theirs.get_input_embeddings().weight)
        ours = sum(leaf.size for leaf in jax.tree.leaves(SHAPES[name].build("bfloat16")))
        assert theirs.num_parameters() + shared == ours
