"""What a result was measured with."""

import importlib.metadata
import platform

from experiments.materials import Materials
from experiments.workdir import Json
from specjax import machine
from specjax.kernels import describe_kernel


def provenance(materials: Materials, commit: str | None) -> Json:
    packages = ("specjax", "jax", "jaxlib", "flax", "transformers", "sacrebleu", "rouge-score")
    return {
        "commit": commit,
        "versions": {"python": platform.python_version()}
        | {p: importlib.metadata.version(p) for p in packages},
        "revisions": {
            name: checkpoint.revision for name, checkpoint in materials.models.checkpoints.items()
        },
        "hardware": machine.describe_hardware(),
        "kernel": describe_kernel(materials.plain.target),
    }
