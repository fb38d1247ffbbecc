"""What a result was measured with."""

import importlib.metadata
import os
import platform
import subprocess
from pathlib import Path

from experiments.materials import Materials
from experiments.workdir import Json
from specjax import machine
from specjax.kernels import describe_kernel


def current_commit() -> str | None:
    if commit := os.environ.get("SPECJAX_COMMIT"):  # A launcher ships the checkout without git.
        return commit
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    except OSError:
        return None
    return result.stdout.strip() or None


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
