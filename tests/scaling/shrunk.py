"""`shrunk.py:NAME` is that config's `tpu` preset, with only its shapes and data made tiny."""

import importlib

from configs.common import HERE
from experiments.plan import model_of


def get_config(name):
    config = importlib.import_module(f"configs.{name}").get_config("tpu")
    config.data_dir, config.scoring_batch_size = str(HERE / "tiny_data"), 2
    for study in config.studies.values():
        study.target = "random:t5-tiny" if "t5" in study.target else "random:llama-tiny"
        study.timed, study.scored = min(study.timed, 2), min(study.scored, 2)
        study.samples, study.max_new_tokens = min(study.samples, 2), 6
        study.batch_sizes, study.task.max_source_tokens = (1,), 12
        for draft in study.drafts.values():
            draft.ks = draft.sampled_ks = (2,) if draft.ks else ()
            draft.tree, draft.warm_up = min(draft.tree, 4), min(draft.warm_up, 1)
            draft.warm_up_target = draft.warm_up_target and study.target
            draft.draft_vocab = min(draft.draft_vocab, 100)
            if draft.model.startswith("skip"):
                draft.model = "skip"
            elif (model := model_of(draft)) and "gram" not in model:
                draft.model = draft.model.replace(model, f"{study.target}:1")
                draft.layers = min(draft.layers, 1)
    return config
