"""`shrunk.py:NAME` is that config's `tpu` preset, with only its shapes and data made tiny."""

import importlib

from configs.common import HERE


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
            if "gram" not in draft.model:
                draft.model, draft.layers = f"{study.target}:1", min(draft.layers, 1)
    return config
