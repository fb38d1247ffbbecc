"""Published drafters against their makers' own code, on tiny models, in float32.

A wrong tap or offset only lowers acceptance, so no test of exactness can find one.
"""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import specjax
from tests.reference.test_transformers import NEWER, load_reference, save_tiny, torch, transformers
from tests.toys import chain_logits

pytestmark = pytest.mark.slow
zlab = pytest.importorskip("dflash.model")
speculators = pytest.importorskip("speculators")
specforge = pytest.importorskip("specforge.modeling.draft")

V, WIDTH, LAYERS, BLOCK, ROOT, MASK = 99, 32, 8, 5, 17, 98
TEXT = [3 + at * at * 7 % 90 for at in range(30)]
KEPT = np.sort(np.random.default_rng(0).permutation(V)[:40])
# Unlike the target's, so that reading the wrong config shows.
LAYER = NEWER | {"num_key_value_heads": 1, "head_dim": 12, "intermediate_size": 40}
LAYER |= {"rope_theta": 300.0, "rms_norm_eps": 1e-3}
SLIDING = {"use_sliding_window": True, "sliding_window": 7}
SLIDING |= {"layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture(autouse=True)
def _eagerly():
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    save_tiny(folder, "qwen3", NEWER | {"num_hidden_layers": LAYERS, "head_dim": 16})
    return folder


def taps_of(reference, layers, text=TEXT):
    hidden = reference(torch.tensor([text]), output_hidden_states=True).hidden_states
    return torch.cat([hidden[layer] for layer in layers], dim=-1)


def randomised(model):
    for name, weight in model.named_parameters():
        weight.copy_(name.endswith("norm.weight") + 0.2 * torch.randn_like(weight))
    if getattr(model, "d2t", None) is not None and len(model.d2t) < V:
        model.d2t.copy_(torch.tensor(KEPT - np.arange(len(KEPT))))
        model.t2d.copy_(torch.tensor(np.isin(np.arange(V), KEPT)))
    return model.eval()


def assert_same(target, drafter, expected, vocabulary=slice(None), k=None):
    engine = specjax.load(target, drafter, k=k or len(expected), dtype="float32")
    predictor = engine.drafter.predictor
    ours, state = chain_logits(engine.target, predictor, jnp.array(TEXT), ROOT, len(expected))
    expected = np.asarray(expected)
    np.testing.assert_allclose(ours[:, vocabulary], expected, atol=1e-4 * np.abs(expected).max())
    return state


def zlab_logits(model, reference):
    hidden = reference(torch.tensor([TEXT[:ROOT]]), output_hidden_states=True).hidden_states
    block = torch.tensor([[TEXT[ROOT]] + [model.mask_token_id] * (model.block_size - 1)])
    scale = zlab._draft_value(model.config, "input_embedding_scale", 1.0)
    output = model(
        target_hidden=zlab.extract_context_feature(hidden, model.target_layer_ids),
        noise_embedding=zlab._raw_input_embeddings(reference, block, scale),
        position_ids=torch.arange(ROOT + model.block_size)[None],
    )
    return model.compute_logits(output[0, 1:], reference.lm_head)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ({"auto_map": {"AutoModel": "dflash.DFlashDraftModel"}}, {"target_layer_ids": [0, 2, 6]}),
        ({"num_hidden_layers": 3}, {}),
        (SLIDING, {"input_embedding_scale": 3.0, "output_multiplier": 0.5}),
        (SLIDING | {"is_causal": False}, {"final_logit_softcapping": 2.0}),
    ],
    ids=["plain", "default-taps", "causal-window", "window"],
)
def test_dflash_from_z_lab(target, tmp_path, outer, inner):
    own = {"num_target_layers": LAYERS, "block_size": BLOCK}
    own["dflash_config"] = inner | {"mask_token_id": MASK}
    model = randomised(zlab.DFlashDraftModel(transformers.Qwen3Config(**LAYER | own | outer)))
    model.save_pretrained(tmp_path / "theirs")
    expected = zlab_logits(model, load_reference(target))
    assert_same(target, tmp_path / "theirs", expected)
    assert_same(target, tmp_path / "theirs", expected[:2])  # The block keeps its size.


def speculator(target, kind, layer, **fields):
    about = {"algorithm": kind, "default_proposal_method": "greedy"}
    about["proposal_methods"] = [{"proposal_type": "greedy"}]
    about["verifier"] = {"name_or_path": str(target), "architectures": []}
    config = speculators.SpeculatorModelConfig.from_dict(
        {"speculators_model_type": kind, "speculators_config": about}
        | {"transformer_layer_config": layer, **fields}
    )
    config.transformer_layer_config._attn_implementation = "eager"
    model = randomised(speculators.SpeculatorModel.registry[kind](config))
    model.load_verifier_weights()
    return model


def load_speculator(folder):
    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    model = speculators.SpeculatorModel.from_pretrained(folder, config=config)
    return model.float().eval()


def eagle3_logits(model, reference, text=TEXT, steps=3):
    """[steps, T - 1, D]: column t starts from the root at position t + 1."""
    found, ids = [], torch.tensor([text])
    hook = model.lm_head.register_forward_hook(lambda *call: found.append(call[2][0]))
    taps = taps_of(reference, model.target_layer_ids, text)
    model(taps[:, :-1], ids[:, 1:], torch.zeros_like(ids[:, 1:]), ttt_steps=steps)
    hook.remove()
    return torch.stack(found)


@pytest.mark.parametrize(
    ("layer", "fields"),
    [
        ({"model_type": "llama", "num_hidden_layers": 1}, {"norm_before_residual": True}),
        ({"model_type": "qwen3", "attention_bias": True}, {"fc_norm": True, "norm_output": True}),
        ({"model_type": "qwen3", "num_hidden_layers": 1}, {"norm_before_fc": True}),
    ],
    ids=["llama", "eagle-3.1-of-two-layers", "joint-norm"],
)
def test_eagle3_from_speculators(target, tmp_path, layer, fields):
    taps = {"eagle_aux_hidden_state_layer_ids": [1, 3, 4, 7], "draft_vocab_size": len(KEPT)}
    model = speculator(target, "eagle3", LAYER | layer, **taps, **fields)
    model.save_pretrained(tmp_path)
    assert_same(target, tmp_path, eagle3_logits(model, load_reference(target))[:, ROOT - 1], KEPT)


def block_outputs(model, reference):
    """The drafting slots' logits and normalised output, from the root."""
    ids, is_anchor = torch.tensor([TEXT]), torch.arange(len(TEXT))[None] == ROOT
    taps, last = taps_of(reference, model.target_layer_ids), taps_of(reference, [-1])
    hidden, logits, *_ = model._backbone_forward(taps, ids, is_anchor, last, 0 * ids, max_anchors=1)
    first = int(not model.config.sample_from_anchor)
    hidden, logits = hidden[:, first:], logits[:, first:]
    if (markov := getattr(model, "markov_head", None)) is not None:
        previous = ids[:, ROOT : ROOT + logits.shape[1]]
        logits = logits + markov.block_bias(prev_token_ids=previous, hidden_states=hidden)
    return logits[0], hidden[0]


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_dflash_and_dspark_from_speculators(target, tmp_path, kind):
    fields = {"aux_hidden_state_layer_ids": [2, 5], "draft_vocab_size": len(KEPT)}
    fields |= {"block_size": BLOCK, "mask_token_id": MASK}
    fields |= {"markov_rank": 6} if kind == "dspark" else {}
    model = speculator(target, kind, LAYER | {"model_type": "qwen3"}, **fields)
    model.save_pretrained(tmp_path)
    logits, hidden = block_outputs(model, load_reference(target))
    assert len(logits) == BLOCK - (kind == "dflash")
    state = assert_same(target, tmp_path, logits, KEPT)
    if kind == "dspark":
        previous = model.markov_head.prev_embeddings(torch.tensor(TEXT[ROOT + BLOCK - 1]))
        chance = model.confidence_head(torch.cat([hidden[-1], previous])).sigmoid()
        np.testing.assert_allclose(state.acceptance[0], chance, atol=1e-4)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("layout", ["specforge", "original"])
def test_eagle3_from_specforge(target, tmp_path, layout):
    """The original layout has the same tensors but for the embedding, and names no taps."""
    layer = LAYER | {"num_hidden_layers": 1, "draft_vocab_size": len(KEPT)}
    model = randomised(specforge.LlamaForCausalLMEagle3(transformers.LlamaConfig(**layer)))
    reference, taps = load_reference(target), [1, 4, 7]
    model.save_pretrained(tmp_path)
    if layout == "original":
        model.embed_tokens, taps = reference.get_input_embeddings(), [2, LAYERS // 2, LAYERS - 3]
        tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
        del tensors["embed_tokens.weight"]
        safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
        edit_config(tmp_path, architectures=["LlamaForCausalLM"])
    else:
        edit_config(tmp_path, eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 3, 6]})

    x, cache, found = model.project_hidden_states(taps_of(reference, taps)[:, :ROOT]), [[], []], []
    mask = torch.full((ROOT, ROOT), -torch.inf).triu(1)[None, None]
    for step in range(3):
        embedded = model.embed_input_ids(torch.tensor([TEXT[1 + step :][:ROOT]]))
        x = model.backbone(embedded, x, cache, mask, torch.arange(ROOT)[None])
        found.append(model.compute_logits(x)[0, -1])
    assert_same(target, tmp_path, torch.stack(found), KEPT)


def test_dspark_from_specforge(target, tmp_path):
    inner = {"mask_token_id": MASK, "target_layer_ids": [1, 6], "markov_rank": 6}
    own = {"num_target_layers": LAYERS, "block_size": BLOCK, "dflash_config": inner}
    config = transformers.Qwen3Config(**LAYER | own, attn_implementation="eager")
    model, reference = randomised(specforge.DSparkDraftModel(config)), load_reference(target)
    model.save_pretrained(tmp_path)
    hidden = model(
        position_ids=torch.arange(ROOT + BLOCK)[None],
        noise_embedding=reference.model.embed_tokens(torch.tensor([[TEXT[ROOT], *[MASK] * 4]])),
        target_hidden=taps_of(reference, [2, 7])[:, :ROOT],
    )
    previous = torch.tensor([TEXT[ROOT : ROOT + BLOCK]])
    logits = model.apply_logits_head(
        reference.lm_head(hidden), prev_token_ids=previous, hidden_states=hidden
    )
    assert_same(target, tmp_path, logits[0])


def test_pard(target, tmp_path):
    """Its makers run an ordinary model of transformers on the text and K - 1 placeholders."""
    save_tiny(tmp_path, "qwen3", LAYER | {"pard_token": MASK})
    logits = load_reference(tmp_path)(torch.tensor([TEXT[: ROOT + 1] + [MASK] * 3])).logits
    assert_same(target, tmp_path, logits[0, -4:])


POEM = np.random.default_rng(1).integers(3, 90, 90).tolist()
PROMPT, NEW = POEM[:6], 60


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    """A target that knows the poem by heart."""
    folder = tmp_path_factory.mktemp("learnt")
    torch.manual_seed(0)
    config = transformers.Qwen3Config(**NEWER | {"num_hidden_layers": 4, "head_dim": 16})
    model, ids = transformers.Qwen3ForCausalLM(config), torch.tensor([POEM])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with torch.enable_grad():
        for _ in range(250):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
    model.save_pretrained(folder)
    return folder


def train_and_export(learnt, folder, method, **fields):
    specjax.train(
        learnt,
        [POEM[:length] for length in range(2, 12)],
        folder / "trained",
        method=method,
        settings=specjax.Settings(max_new_tokens=64),
        **{"steps": 150, "evaluations": 1, "k": 4, "batch_size": 2, "dtype": "float32"},
        **{"hidden_layers": (1, 2, 3), **fields},
    )
    return specjax.export(folder / "trained", folder / "exported")


def rounds_of(learnt, drafter):
    """Each round's tokens, from the first generated token on, as the makers' loops begin."""
    done = specjax.load(learnt, drafter, k=4, dtype="float32").generate(
        POEM[: len(PROMPT) + 1], max_new_tokens=NEW - 1
    )
    assert done.tokens == POEM[len(PROMPT) + 1 :][: NEW - 1]
    return [1 + one.accepted for one in done.by_round][:-1]  # The limit may cut the last.


def test_an_exported_dflash_takes_the_same_rounds_in_its_makers_loop(learnt, tmp_path, monkeypatch):
    exported = train_and_export(learnt, tmp_path, "dflash")
    model, reference = zlab.DFlashDraftModel.from_pretrained(exported), load_reference(learnt)
    for drafter in (tmp_path / "trained", exported):
        assert_same(learnt, drafter, zlab_logits(model, reference))
    monkeypatch.setattr(zlab, "_cuda_time", lambda: 0.0)
    stats = zlab.dflash_generate(
        model, reference, torch.tensor([PROMPT]), NEW, None, return_stats=True
    )
    theirs = stats.acceptance_lengths[:-1]
    assert rounds_of(learnt, exported) == rounds_of(learnt, tmp_path / "trained") == theirs
    assert np.mean(theirs) > 4.5
    edit_config(
        tmp_path / "exported", dflash_config={"mask_token_id": 98, "target_layer_ids": [-1, 0, 1]}
    )
    assert np.mean(rounds_of(learnt, exported)) < np.mean(theirs) - 0.5


def test_so_does_an_exported_eagle3(learnt, tmp_path):
    """speculators has no loop, but its training pass drafts from every root."""
    exported = train_and_export(learnt, tmp_path, "eagle3", draft_vocab=90)
    model, reference = load_speculator(exported), load_reference(learnt)
    vocabulary = (model.d2t + torch.arange(90)).numpy()
    for drafter in (tmp_path / "trained", exported):
        assert_same(learnt, drafter, eagle3_logits(model, reference)[:, ROOT - 1], vocabulary)
    drafted = vocabulary[eagle3_logits(model, reference, POEM, 4).argmax(-1)].T
    root, theirs = len(PROMPT), []
    while root < len(PROMPT) + NEW - 1:
        theirs.append(1 + int(np.cumprod(drafted[root - 1] == POEM[root + 1 :][:4]).sum()))
        root += theirs[-1]
    assert rounds_of(learnt, exported) == theirs[:-1]
    assert np.mean(theirs) > 4.5
    edit_config(tmp_path / "exported", eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    assert np.mean(rounds_of(learnt, exported)) < np.mean(theirs) - 0.5


def test_an_exported_dspark_gives_the_same_logits(learnt, tmp_path):
    options = {"markov_rank": 8, "sample_from_anchor": True}
    exported = train_and_export(learnt, tmp_path, "dflash", method_options=options, draft_vocab=90)
    model = load_speculator(exported)
    logits, _ = block_outputs(model, load_reference(learnt))
    for drafter in (tmp_path / "trained", exported):
        assert_same(learnt, drafter, logits, (model.d2t + torch.arange(90)).numpy())
    assert np.mean(rounds_of(learnt, exported)) > 4.5
