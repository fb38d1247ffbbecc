import importlib
import json
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest

pytestmark = pytest.mark.thorough

from experiments.run import main
from specjax import InputError, Settings
from specjax.experiments import builders, config_fields, runner, workdir
from specjax.experiments.config_fields import ks_of
from specjax.experiments.plan import Cell, all_cells
from specjax.experiments.results import Summary
from specjax.options.loading import ModelOptions

ROOT = Path(__file__).parents[2]
ONE = Cell("plain", "one")
NAMES = [
    "leviathan_ende",
    "leviathan_cnndm",
    "leviathan_alpha",
    "chen_xsum",
    "chen_humaneval",
    "sweep",
    "methods",
    "distill_ende",
    "distill_cnndm",
    "distill_xsum",
    "distill_humaneval",
    "heads",
    "modern",
]


def get(name, preset):
    return importlib.import_module(f"configs.{name}").get_config(preset)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("preset", ["tiny", "cpu", "tpu"])
def test_every_preset_builds_and_pins_algorithm_1(name, preset):
    config = get(name, preset)
    names = [cell.name for cell in all_cells(config)]
    assert len(set(names)) == len(names) > 0
    assert config.verifier == ("auto" if name in ("methods", "heads", "modern") else "token")
    for study in config.studies.values():
        assert not study.simulated_alpha or study.target.startswith("random:")


@pytest.mark.parametrize(
    "name", [one for one in NAMES if one.startswith(("lev", "sweep", "distill", "modern"))]
)
def test_a_gpu_preset_is_for_one_card_and_trains_only_what_fits_it(name):
    config = get(name, "gpu")
    assert (config.topology, config.mesh, config.preset) == ("h100", "", "gpu")
    assert all_cells(config)
    assert {one.method for one in config.trainings.values()} <= {"distill"}


def test_the_speech_presets_build_and_the_tiny_one_runs(tmp_path):
    assert all_cells(get("whisper", "cpu"))
    assert get("whisper", "gpu").topology == "h100"
    main(["run", f"--config={ROOT}/configs/whisper.py:tiny", "--workdir", str(tmp_path)])
    summary = Summary.load(tmp_path)
    assert {row["draft"] for row in summary.timing} == {"small", "distill", "eagle"}
    [row] = summary.speculative
    assert (row["scores"], row["identical"]) == (summary.plain_of(row)["scores"], 1)
    assert "wer" in row["scores"]


def test_the_full_presets_have_the_sizes_that_the_manual_reports():
    for name, examples in [("leviathan_ende", 300), ("leviathan_cnndm", 50)]:
        papers = get(name, "tpu").studies.xxl.drafts
        for study in get(name, "full").studies.values():
            assert study.timed == examples
            for size, draft in study.drafts.items():
                assert (draft.ks, draft.sampled_ks) == (papers[size].ks, papers[size].sampled_ks)
    for name in ("chen_xsum", "chen_humaneval"):
        study = get(name, "full").studies.smollm2
        assert (study.timed, study.drafts.small.ks) == (50, tuple(range(1, 8)))
    study = get("sweep", "full").studies.drafts
    assert {draft.ks for draft in study.drafts.values()} == {tuple(range(1, 11))}
    assert len(all_cells(get("sweep", "full"))) == 6


def test_the_tpu_presets_have_the_papers_draft_lengths():
    for name, expected in [
        ("leviathan_ende", [7, 7, 7, 7, 5, 3]),
        ("leviathan_cnndm", [5, 5, 3, 5, 3, 3]),
    ]:
        drafts = get(name, "tpu").studies.xxl.drafts
        sizes = ("small", "base", "large")
        assert [k for t in (0, 1) for size in sizes for k in ks_of(drafts[size], t)] == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("leviathan_ende", ["Theorem 3.8", "bleu"]),
        ("leviathan_cnndm", ["rouge2"]),
        ("leviathan_alpha", ["bigram", "LOSSY"]),
        ("chen_xsum", ["SIMULATED", "rouge2"]),
        ("chen_humaneval", ["pass@1"]),
        ("sweep", ["bigram"]),
        ("methods", ["recycle", "qa (n = 1)", "tree=4"]),
        ("distill_xsum", ["finetune", "cross-entropy", "Gain in α", "Times the baseline's"]),
        ("heads", ["eagle_tree_4", "medusa_tree_4", "α on its held-out prompts"]),
        *((f"distill_{name}", ["Gain in α"]) for name in ("ende", "cnndm", "humaneval")),
    ],
)
def test_every_tiny_preset_runs(tmp_path, capsys, name, expected):
    main(["run", "--config", f"{ROOT}/configs/{name}.py:tiny", "--workdir", str(tmp_path)])
    table, summary = (tmp_path / "results.md").read_text(), Summary.load(tmp_path)
    assert table == capsys.readouterr().out
    assert all(text in table for text in expected), table
    assert "Paper" not in table  # The weights are random.
    assert not (tmp_path / "speedup_beside_the_paper.png").exists()
    assert summary.cells_missing == 0
    assert summary.provenance[0]["versions"]["jax"]
    assert '"text"' not in (tmp_path / "summary.json").read_text()
    for row in summary.timing:
        assert len(row["rounds_by_accepted"]) == row["k"] + 1
        assert (row["speedup_interval"] is None) == (row["prompts"] == row["batch_size"])
    for row in summary.speculative:
        if row["temperature"] == 0:
            assert (row["scores"], row["identical"]) == (summary.plain_of(row)["scores"], 1)
    for row in summary.alpha:
        assert all(one["value"] > row["alpha"]["value"] for one in row["lossy_alpha"].values())
    assert (tmp_path / "speedup_by_k.png").exists() == (name == "sweep")
    trains = name == "heads" or name.startswith("distill")
    assert (tmp_path / "speedup_by_method.png").exists() == (trains or name == "methods")
    assert (tmp_path / "learning_curves.png").exists() == trains
    for row in summary.alpha:
        if "gain" in row:
            before = summary.acceptance_of(row | {"draft": "before"})["alpha"]["value"]
            assert row["gain"]["value"] == pytest.approx(row["alpha"]["value"] - before)


def test_a_killed_run_resumes_and_another_config_is_refused(tmp_path):
    command = [sys.executable, "-m", "experiments.run", "--config=configs/leviathan_alpha.py:tiny"]
    with subprocess.Popen([*command, f"--workdir={tmp_path}"], cwd=ROOT) as child:
        while not list(tmp_path.glob("cells/*.json")):
            assert child.poll() is None
            time.sleep(0.02)
        child.kill()
    before = {file: file.stat().st_mtime_ns for file in tmp_path.glob("cells/*.json")}
    config = get("leviathan_alpha", "tiny")
    assert len(before) < len(all_cells(config))
    assert runner.run(config, tmp_path).cells_missing == 0
    assert {file: file.stat().st_mtime_ns for file in before} == before

    config.studies.ende.max_new_tokens = 9
    with pytest.raises(InputError, match=r"studies\.ende\.max_new_tokens was 8 and is now 9"):
        runner.run(config, tmp_path)


def test_only_runs_the_cells_named_and_what_they_need(tmp_path):
    config = get("leviathan_alpha", "tiny")
    config.only = "alpha-t1"
    summary = runner.run(config, tmp_path)
    assert (len(summary.plain), len(summary.alpha), summary.cells_missing) == (1, 2, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep.py:tiny", "--config.sede=1"], "sede"),
        (["sweep.py:tiny", "--config.studies.drafts.timde=1"], "timde"),
        (["sweep.py:tiny", "--config.seed=many"], "many"),
        (["sweep.py:tiny", "--config.studies.drafts.top_p=2"], "study 'drafts': top_p"),
        (["sweep.py:tiny", "--config.studies.drafts.timed=99"], "99 examples .*`timed`.* has 2"),
        (["sweep.py:tiny", "--config.only=nothing"], "no cell to run"),
        (
            ["sweep.py:tiny", "--config.studies.drafts.task.split=train"],
            "apart from what is measured",
        ),
        (["sweep.py:huge"], "give CONFIG:PRESET, with one of tiny, cpu, full, tpu"),
        (["absent.py:tiny"], "there is no file .*absent"),
        (["methods.py:tiny", "--config.verifier=block"], "not exact on a tree"),
        (["heads.py:tiny", "--config.trainings.t5_eagle.task.split=test"], "on a test split"),
        (["heads.py:tiny", "--config.studies.t5.target=trained/absent"], "names no training"),
        (["heads.py:tiny", "--config.studies.t5.target=trained/t5_eagle"], "not a whole model"),
        (["heads.py:tiny", "--config.trainings.t5_eagle.draft=trained/t5_eagle"], "from itself"),
        (["distill_ende.py:tiny", "--config.studies.t5.baseline=x"], "not one of its drafts"),
    ],
)
def test_bad_input(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        main(
            [
                "run",
                f"--config={ROOT}/configs/{arguments[0]}",
                *arguments[1:],
                f"--workdir={tmp_path}",
            ]
        )


def test_a_folder_from_before_a_field_was_added_opens_while_that_field_is_off(tmp_path):
    with workdir.Workdir(tmp_path, {"studies": {}, "draft": {"k": 1}}) as work:
        work.save_parts(ONE, [()], {})
    with pytest.raises(InputError, match="tree was None and is now 4"):
        workdir.Workdir(tmp_path, {"studies": {}, "draft": {"k": 1, "tree": 4}}).__enter__()
    with workdir.Workdir(tmp_path, {"studies": {}, "draft": {"k": 1, "tree": 0}}) as work:
        assert work.files_of(ONE)
    with pytest.raises(InputError, match="tree was 0 and is now 4"):
        workdir.Workdir(tmp_path, {"studies": {}, "draft": {"k": 1, "tree": 4}}).__enter__()


def test_an_option_that_a_folder_lacks_must_be_at_its_default_even_if_that_is_not_zero(tmp_path):
    with workdir.Workdir(tmp_path, {"studies": {}}) as work:
        work.save_parts(ONE, [()], {})
    with workdir.Workdir(tmp_path, {"studies": {}, "top_p": 1.0, "tree_rates": ()}) as work:
        assert work.files_of(ONE)
    with pytest.raises(InputError, match="max_new_tokens was None and is now 0"):
        workdir.Workdir(tmp_path, {"studies": {}, "max_new_tokens": 0}).__enter__()


def test_options_and_settings_are_fields_of_a_config():
    config = get("sweep", "tiny")
    study = config.studies.drafts
    assert config_fields.model_options_of(config) == ModelOptions(draft_quantize="none")
    config.quantize, study.min_p, study.drafts.small.tree = "int8", 0.25, 4
    assert config_fields.model_options_of(config).quantize == "int8"
    assert config_fields.settings_of(config, study, 1.0).min_p == 0.25
    assert config_fields.draft_config_of(study.drafts.small).tree == 4


def test_a_folder_in_use_or_of_other_files_or_of_a_later_format_is_refused(tmp_path):
    with (
        workdir.Workdir(tmp_path / "busy", {"studies": {}}),
        pytest.raises(InputError, match="another run"),
    ):
        workdir.Workdir(tmp_path / "busy", {"studies": {}}).__enter__()
    with pytest.raises(InputError, match="holds other files"):
        workdir.Workdir(tmp_path, {"studies": {}}).__enter__()
    (tmp_path / "summary.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        Summary.load(tmp_path)


@pytest.mark.parametrize("name", ["distill_ende", "distill_xsum", "distill_humaneval", "heads"])
def test_planning_a_tpu_preset_that_trains_fetches_nothing(name, monkeypatch):
    from specjax.experiments.shapes import open_shape
    from specjax.experiments.trainings import outlining

    monkeypatch.setattr(
        "specjax.factory.loading.load_tokenizer", lambda *_, **__: pytest.fail("fetched")
    )
    config = importlib.import_module(f"configs.{name}").get_config("tpu")
    outlines = [outlining(config, open_shape)(f"trained/{one}") for one in config.trainings]
    assert all(one.open_tokenizer() for one in outlines)


def test_a_published_drafters_figure_is_shown_only_in_its_own_setting():
    from specjax.experiments.published import tokens_per_round

    summary = types.SimpleNamespace(config=get("modern", "gpu").to_dict())
    row = {"study": "mt_bench", "draft": "dspark", "k": 7, "temperature": 1.0}
    assert tokens_per_round(summary, row) == 3.72
    for other in ({"temperature": 0.0}, {"k": 4}, {"draft": "pard"}):
        assert tokens_per_round(summary, row | other) is None


def test_a_training_takes_the_chat_templates_options():
    config, entry = get("modern", "tiny"), {"chat_template_kwargs": {"enable_thinking": False}}
    training = builders.training("random:qwen3-tiny", "gsm8k", max_new_tokens=9, **entry)
    expected = Settings(max_new_tokens=9, seed=0, **entry)
    assert config_fields.training_settings_of(config, training) == expected
