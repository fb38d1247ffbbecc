"""Heads that are defined outside the package, as in the manual's example."""

import dataclasses
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import specjax
from specjax import InputError, load_model
from specjax.checkpoints import open_checkpoint
from specjax.checkpoints.generation_config import GenerationConfig
from specjax.checkpoints.published_heads import open_published_heads
from specjax.checkpoints.saved import write_network
from specjax.cli.main import main
from specjax.drafters import heads as lib
from specjax.drafters.heads import registry
from specjax.experiments import builders, runner
from specjax.factory.draft_config import DraftConfig
from specjax.models.layers import declared_weights
from specjax.system.locations import as_path
from specjax.testing import Contract
from specjax.training import Recipe
from specjax.training.folder import Folder
from specjax.training.starts import initial_checkpoint
from tests.toys import same_weights
from tests.training.conftest import MANUAL
from tests.training.runs import train, weights_in

pytestmark = pytest.mark.usefixtures("hydra_heads")
NAME, TARGET = "hydra_heads:HYDRA", "random:llama-tiny"


def new_heads(name=NAME, **options):
    start = initial_checkpoint(Recipe(method=name), open_checkpoint(TARGET), None, 0, options)
    return load_model(start, "float32")


@pytest.mark.thorough
def test_the_manuals_commands_train_a_draft_that_decodes_exactly():
    rows = [json.dumps({"prompt": f"line {index}"}) for index in range(10)]
    Path("prompts.jsonl").write_text("\n".join(rows))
    (script,) = re.findall(r"```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    for command in script.replace("\\\n", "").splitlines():
        sys.modules.pop("hydra_heads", None)  # As in a new process.
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(command)[1:])
        assert stopped.value.code == 0, command
    assert ",hydra,hydra,trained heads," in Path("figures/results.csv").read_text()
    first, *_, last = map(json.loads, Path("hydra/training/metrics.jsonl").read_text().splitlines())
    assert last["held_out_loss"] < first["held_out_loss"]

    engine = specjax.load(TARGET, "hydra", k=3, dtype="float32", batch_size=2)
    assert engine.drafter.predictor.heads.up.outputs == 4 * 64
    prompts = ["line 1", "line 2", "l"]
    ours, plain = (
        one.generate(prompts, max_new_tokens=16) for one in (engine, engine.replace(drafter=None))
    )
    assert [one.tokens for one in ours] == [one.tokens for one in plain]
    assert sum(one.accepted for one in ours) > 0


@pytest.mark.thorough
def test_the_object_trains_on_a_mesh_resumes_and_keeps_the_contract(monkeypatch):
    options = {"steps": 4, "evaluations": 2, "cache": "cache", "draft_sharding": "split"}
    options |= {"method": registry.import_method(NAME), "mesh": "data=2,model=2"}
    assert train("whole", **options).method == NAME
    save = Folder.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise InterruptedError

    with monkeypatch.context() as patch:
        patch.setattr(specjax.Engine, "begin", lambda *_: pytest.fail("the cache was not used"))
        patch.setattr(Folder, "save", save_and_stop)
        with pytest.raises(InterruptedError):
            train("resumed", **options)
        with pytest.raises(InputError, match=r"method_options was \{\}"):
            train("resumed", method_options={"expansion": 1}, **options)
        patch.setattr(Folder, "save", save)
        train("resumed", **options)
    np.testing.assert_array_equal(weights_in("resumed"), weights_in("whole"))

    heads, config = load_model("whole", "float32"), DraftConfig("whole", k=2, tree=4)
    Contract(lambda target: config.drafter(target, model=heads), family="llama").check()


@pytest.mark.thorough
def test_a_config_trains_them_with_their_options():
    Path("prompts.txt").write_text("".join(f"line {index}\n" for index in range(10)))
    sizes = {"steps": 2, "max_new_tokens": 16, "method_options": {"expansion": 4}}
    training = builders.training(TARGET, "file:prompts.txt", method=NAME, **sizes)
    summary = runner.run(builders.experiment("mine", trainings={"own": training}), "work")
    assert "alpha" in summary.training[0]["metrics"][-1]
    assert open_checkpoint("work/trained/own").config.options == (("expansion", 4),)


def test_a_folder_cannot_import_a_module_that_the_user_never_named(
    hydra_heads, tmp_path, monkeypatch
):
    write_network(
        new_heads(expansion=1), folder := as_path(tmp_path / "heads"), None, [], GenerationConfig()
    )
    monkeypatch.setenv("SPECJAX_CACHE_DIR", str(tmp_path / "cache"))

    def opens():
        sys.modules.pop("hydra_heads", None)
        try:
            return open_checkpoint(folder).config.options == (("expansion", 1),)
        except InputError as error:
            if f"SPECJAX_HEADS_METHODS={NAME}" not in str(error) or "hydra_heads" in sys.modules:
                raise
            return False

    assert open_checkpoint(folder).config.method == NAME  # The module is already imported.
    assert not opens()
    with monkeypatch.context() as patch:
        patch.setenv("SPECJAX_HEADS_METHODS", f"other:OTHER,{NAME}")
        assert opens()
    registry.trust(NAME)
    assert opens()

    shutil.copy(
        hydra_heads, folder
    )  # A namesake of the trusted module, which came with the folder.
    monkeypatch.syspath_prepend(folder)
    assert not opens()


@pytest.mark.parametrize(
    ("name", "message"), [("os:getcwd", "no HeadsMethod"), ("hydra", "lacks, 'hydra'")]
)
def test_a_folder_can_name_nothing_but_a_method(name, message):
    with pytest.raises(InputError, match=message):
        registry.stored_method(name, "folder")


def test_a_recipe_imports_nothing():
    assert Recipe(method=NAME).sources == ["target"]
    assert "hydra_heads" not in sys.modules


def test_mistakes_in_a_method_are_named(monkeypatch):
    method = registry.import_method(NAME)
    assert (registry.name_of(method), registry.name_of(lib.EAGLE)) == (NAME, "eagle")
    with pytest.raises(InputError, match="top level of a module"):
        specjax.train(TARGET, ["a", "b"], "out", method=dataclasses.replace(method))

    def with_flax_layer(config, dtype):
        heads = lib.Heads(config)
        heads.weight = nnx.Param(jnp.zeros(2))
        return heads

    for changes, message in [
        ({"build": with_flax_layer}, "all its weights in the Linear"),
        ({"hidden_layers": lambda _: [3]}, r"hidden layers \(3,\), but .* has 2"),
    ]:
        monkeypatch.setattr("hydra_heads.HYDRA", dataclasses.replace(method, **changes))
        with pytest.raises(InputError, match=message):
            new_heads()


def test_published_heads_are_read_through_their_layout(tmp_path, monkeypatch):
    def read_config(raw, target):
        return {"options": (("expansion", raw["ratio"]),)} if "ratio" in raw else None

    heads, target = new_heads(expansion=3), open_checkpoint(TARGET)
    layout = lib.PublishedLayout(read_config, str.upper)
    monkeypatch.setattr(
        "hydra_heads.HYDRA", dataclasses.replace(registry.import_method(NAME), published=layout)
    )
    monkeypatch.setenv("SPECJAX_HEADS_METHODS", NAME)

    def opened(**raw):
        Path("config.json").write_text(json.dumps(raw))
        return open_published_heads(str(tmp_path), tmp_path, target)

    tensors = {path.upper(): np.asarray(one[...]) for path, one in declared_weights(heads).items()}
    safetensors.numpy.save_file(tensors, "model.safetensors")
    assert same_weights(load_model(opened(ratio=3), "float32"), heads)
    drafter = specjax.load(TARGET, tmp_path, k=2, dtype="float32").drafter
    assert same_weights(drafter.predictor.heads, heads)
    assert opened(model_type="llama") is None
    with pytest.raises(InputError, match=r"DOWN\.WEIGHT .* has the shape"):
        opened(ratio=2).open_weights()
