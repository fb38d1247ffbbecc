"""Published drafters in, and exports out. tests/reference has them beside their makers' code."""

import dataclasses
import json
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import specjax
from specjax import InputError, load_model
from specjax.checkpoints import export, open_checkpoint
from specjax.checkpoints.generation_config import GenerationConfig
from specjax.checkpoints.published_heads import open_draft
from specjax.checkpoints.saved import write_network
from specjax.families.family import random_shapes
from specjax.system.locations import as_path
from specjax.training import Recipe
from specjax.training.starts import initial_checkpoint, with_layers
from tests.toys import T5X, chain_logits, same_weights, sentencepiece_model

TARGET = "random:qwen3-tiny"
DSPARK = {"markov_rank": 4, "confidence_inputs": 68, "sample_from_anchor": True}
KINDS = {"eagle3": ("eagle3", {}), "dflash": ("dflash", {}), "dspark": ("dflash", DSPARK)}


def saved_heads(folder, method, options=None, target=TARGET, **fields):
    recipe = Recipe(method=method, k=3, draft_vocab=100, **fields)
    start = initial_checkpoint(recipe, open_checkpoint(target), None, 1, options)
    config = dataclasses.replace(start.config, vocabulary=tuple(range(3, 203, 2)))
    heads = load_model(start.with_weights(config, start.open_weights()[1]), "float32")
    write_network(heads, as_path(folder), start.open_tokenizer(), (), GenerationConfig())
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    for kind, (method, options) in KINDS.items():
        specjax.export(saved_heads(folder / f"{kind}-own", method, options), folder / kind)
    return folder


def edited(source, folder, drop=(), tensors=None, **changes):
    folder.mkdir(exist_ok=True)
    raw = json.loads((source / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(raw))
    held = safetensors.numpy.load_file(source / "model.safetensors") | (tensors or {})
    kept = {name: one for name, one in held.items() if name not in drop}
    safetensors.numpy.save_file(kept, folder / "model.safetensors")
    return folder


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_an_export_drafts_as_its_source_does(exported, kind):
    found = []
    for name in (f"{kind}-own", kind):
        engine = specjax.load(TARGET, exported / name, k=3, dtype="float32")
        text = jnp.arange(20, 40)
        found.append(chain_logits(engine.target, engine.drafter.predictor, text, 9, 3)[0])
    assert np.isfinite(found[0][:, 3:203:2]).all()
    np.testing.assert_allclose(found[1][:, 3:203:2], found[0][:, 3:203:2], atol=1e-4)


@pytest.mark.thorough
@pytest.mark.usefixtures("library")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("eagle3", {"tree": 6, "draft_quantize": "int4"}),
        ("dflash", {"tree": 6}),
        ("dspark", {}),
        ("dspark", {"mesh": "data=2,model=2", "draft_sharding": "split", "dtype": "float32"}),
    ],
)
def test_it_leaves_seeded_text_as_it_is_while_rows_come_and_go(exported, kind, options):
    engine = specjax.load(TARGET, exported / kind, batch_size=2, **options)
    requests = [
        specjax.Request(
            "ab" * size, specjax.Settings(temperature=size % 2, max_new_tokens=9, seed=1)
        )
        for size in (1, 2, 3, 50, 4)
    ]
    done, plain = (one.generate(requests) for one in (engine, engine.replace(drafter=None)))
    assert [one.tokens for one in done] == [one.tokens for one in plain]


def test_a_block_is_drafted_whole_by_default_and_no_further(exported):
    assert specjax.load(TARGET, exported / "dspark", verifier="token").drafter.k == 3
    with pytest.raises(InputError, match="at most 3 tokens ahead"):
        specjax.load(TARGET, exported / "dflash", k=4)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("eagle3", {"target_hidden_size": 32}, "another target, whose width is 32 and not 64"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [0, 1, 9]}, "another target.* 2 layers"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [0, 1]}, r"fc\.weight .* has the shape"),
        ("eagle3", {"drop": ["d2t"]}, "needs the tensor d2t"),
        ("eagle3", {"tensors": {"d2t": -np.arange(100)}}, "distinct tokens"),
        ("eagle3", {"drop": ["norm.weight"]}, "lacks the array norm.weight"),
        ("eagle3", {"tensors": {"fc.bias": np.zeros(64)}}, "no place for, such as fc.bias"),
        ("eagle3", {"speculators_model_type": "peagle"}, "other kinds are not supported"),
        ("dflash", {"vocab_size": 500}, "another target, whose vocabulary is 500"),
        ("dflash", {"num_target_layers": 36}, "another target, whose number of layers is 36"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "DFlash 2"),
        ("dflash", {"dflash_config": {}}, "mask_token_id is missing"),
        (
            "dflash",
            {"drop": ["layers.0.self_attn.q_norm.weight", "layers.1.self_attn.q_norm.weight"]},
            "lacks.*q_norm",
        ),
        ("dflash", {"tensors": {"norm.weight": np.ones(64, np.int32)}}, "must hold floats"),
        ("dflash", {"swa_window_size": 4}, "swa_window_size"),
        (
            "dspark",
            {"drop": [f"confidence_head.proj.{one}" for one in ("weight", "bias")]},
            "lacks",
        ),
        ("dflash", {"block_size": 1}, "drafts nothing"),
        ("dflash", {"model_type": "gemma4"}, "Llama's or Qwen3's"),
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type"),
    ],
)
def test_a_drafter_that_would_draft_wrongly_is_refused(exported, tmp_path, kind, changes, message):
    with pytest.raises(InputError, match=message):
        open_draft(
            edited(exported / kind, tmp_path, **changes), open_checkpoint(TARGET)
        ).open_weights()


@pytest.mark.parametrize("key", [{"shift_label": True}, {"projector_type": "dspark"}])
def test_every_spelling_of_drafting_from_the_anchor_is_read(exported, tmp_path, key):
    inner = {"mask_token_id": 1, "target_layer_ids": [-1, 0, 0]} | key
    folder = edited(exported / "dflash", tmp_path, dflash_config=inner)
    assert open_draft(folder, open_checkpoint(TARGET)).config.depth == 4


@pytest.mark.long
def test_a_drafter_may_be_narrower_than_its_target(exported, tmp_path):
    raw = json.loads((exported / "eagle3/config.json").read_text())
    held = safetensors.numpy.load_file(exported / "eagle3/model.safetensors")
    widths = {"fc": (32, 192), "embed_tokens": (264, 32), "lm_head": (100, 32), "q_proj": (128, 64)}
    widths |= dict.fromkeys(("k_proj", "v_proj"), (64, 64)) | {"o_proj": (32, 128)}
    widths |= dict.fromkeys(("gate_proj", "up_proj"), (128, 32)) | {"down_proj": (32, 128)}
    cut = {
        name: np.resize(one, widths.get(name.split(".")[-2], 32))
        for name, one in held.items()
        if "." in name
    }
    layer = raw["transformer_layer_config"] | {"hidden_size": 32}
    folder = edited(exported / "eagle3", tmp_path, tensors=cut, transformer_layer_config=layer)
    engine = specjax.load(TARGET, folder, k=2, dtype="float32")
    done, plain = (
        one.generate("Hi", max_new_tokens=6) for one in (engine, engine.replace(drafter=None))
    )
    assert (done.tokens, done.drafted > 0) == (plain.tokens, True)


def test_a_drafter_is_no_target_and_has_none_with_an_encoder(exported):
    with pytest.raises(InputError, match="holds a drafter, not a whole model"):
        specjax.load(exported / "dflash")
    with pytest.raises(InputError, match="another target"):
        specjax.load("random:t5-tiny", exported / "dflash")
    with pytest.raises(InputError, match="decoder-only"):
        specjax.train("random:t5-tiny", ["a", "b"], exported / "unused", method="eagle3")


class Trap:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return open, (str(self.mark), "w")


def test_neither_a_pickle_nor_an_auto_map_is_run(exported, tmp_path):
    folder = edited(exported / "dflash", tmp_path, auto_map={"AutoModelForCausalLM": "own.Model"})
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(folder / "ran")))
    assert specjax.load(TARGET, folder).drafter is not None
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"a pickle can run code.*weights_only=True"):
        specjax.load(TARGET, folder)
    assert not (folder / "ran").exists()


@pytest.mark.thorough
def test_a_published_drafter_is_fine_tuned_and_exported_again(exported, tmp_path, run):
    settings = specjax.Settings(max_new_tokens=8)
    specjax.train(
        *(TARGET, list("abcdef"), tmp_path / "tuned"),
        **{"method": "eagle3", "draft": exported / "eagle3", "steps": 2, "settings": settings},
        **{"k": 2, "method_options": {"anchor_stride": 2}},
    )
    status, printed, _ = run("export", tmp_path / "tuned", "--output", tmp_path / "again")
    assert (status, printed) == (0, f"Wrote {tmp_path / 'again'}\n")
    before, after = (
        safetensors.numpy.load_file(one / "model.safetensors")
        for one in (exported / "eagle3", tmp_path / "again")
    )
    assert before.keys() == after.keys()
    for frozen in ("d2t", "embed_tokens.weight", "lm_head.weight"):
        assert (before[frozen] == after[frozen]).all()
    assert 0 < np.abs(before["fc.weight"] - after["fc.weight"]).max() < 0.02
    with pytest.raises(InputError, match="other weights"):
        specjax.export(tmp_path / "tuned", tmp_path / "wrong", target=f"{TARGET}:1")


@pytest.mark.parametrize("shape", [name for name in random_shapes() if name.endswith("-tiny")])
def test_an_exported_model_is_read_back_whole(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(export, "SHARD_BYTES", 200_000)
    source = open_checkpoint(f"random:{shape}")
    again = open_checkpoint(specjax.export(f"random:{shape}", tmp_path))
    assert (again.config.canonical(), again.end_tokens) == (
        source.config.canonical(),
        source.end_tokens,
    )
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert same_weights(load_model(again, "float32"), load_model(source, "float32"))


def test_a_published_drafter_is_converted_and_a_model_gains_a_tokenizer(exported, tmp_path, run):
    assert (
        run("export", exported / "dflash", "--output", tmp_path / "a", "--target", TARGET)[0] == 0
    )
    assert (tmp_path / "a/config.json").read_text() == (exported / "dflash/config.json").read_text()
    pieces = sentencepiece_model(tmp_path, vocab_size=6)
    assert run("export", T5X / "orbax", "--output", tmp_path / "b", "--tokenizer", pieces)[0] == 0
    assert (tmp_path / "b/spiece.model").read_bytes() == pieces.read_bytes()


def test_what_cannot_be_exported_leaves_nothing(exported, tmp_path):
    for folder, message in [
        (saved_heads(tmp_path / "a", "medusa"), "eagle3 and dflash have one"),
        (saved_heads(tmp_path / "b", "dflash", target="random:t5-tiny"), "encoder-decoder"),
        (saved_heads(tmp_path / "c", "eagle3", hidden_layers=(0, -1)), "input of the LM head"),
    ]:
        with pytest.raises(InputError, match=message):
            specjax.export(folder, tmp_path / "out")
        assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="not empty"):
        specjax.export(TARGET, exported)


def test_a_pard_model_is_known_by_its_token(tmp_path):
    specjax.export(TARGET, tmp_path / "plain")
    pard = edited(tmp_path / "plain", tmp_path / "pard", pard_token=200)
    drafter = specjax.load(TARGET, pard, verifier="token").drafter
    assert (drafter.k, drafter.predictor.mask_token, drafter.replayable) == (8, 200, False)
    assert with_layers(open_checkpoint(pard), ()).config.mask_token is None
    with pytest.raises(InputError, match="pard_token must be"):
        specjax.load(TARGET, edited(pard, tmp_path / "bad", pard_token=10**6))


def test_layers_that_are_kept_keep_their_own_rope():
    smollm3 = open_checkpoint("random:smollm3-tiny")
    assert with_layers(smollm3, [1]).config.unrotated_layers == (0,)
    assert with_layers(smollm3, [0, 0]).config.unrotated_layers == ()
