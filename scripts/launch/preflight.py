"""Checks that a run's config, modules, files and models can be read where it will run.

It runs as a program in the shipped copy: on hosts that exist, or here in place of new ones.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from experiments import run as experiment
from specjax import InputError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from specjax.checkpoints import Checkpoint

# What Python needs to start here and to reach the hub. A new host has no other variable of ours.
_KEPT = r"(?i)HOME|(LD_LIBRARY_)?PATH|TMPDIR|LANG|\w+_PROXY|SSL_CERT_\w+|HF_ENDPOINT|HF_HUB_OFFLINE"
ADVICE = (
    "The hosts get only what git tracks and what you name: a file with --ship, a data folder with "
    "--data, and a token for gated models with --env HF_TOKEN. No login is shipped."
)


def chosen_parts(config: "ConfigDict") -> list["ConfigDict"]:
    """Checks a config, and returns the trainings and studies that it will run."""
    from specjax.experiments.plan import chosen_cells

    names = dict.fromkeys((cell.kind == "training", cell.study) for cell in chosen_cells(config))
    return [(config.trainings if trains else config.studies)[name] for trains, name in names]


def possible_paths(config: "ConfigDict") -> list[str]:
    """Returns each name in a config that may be the path of a local file or folder."""
    names = [config.data_dir]
    for part in chosen_parts(config):
        names += [*_models(part), part.tokenizer, part.task.home]
        names += re.findall("^file:(.*)", part.task.name)
    return [name for name in dict.fromkeys(names) if name and "://" not in name]


def rehearse(archive: Path, root: Path, variables: Mapping[str, str], use_hub: bool) -> None:
    """Runs the check as a new host would: with the archive and variables, but no login or cache."""
    kept = {name: value for name, value in os.environ.items() if re.fullmatch(_KEPT, name)}
    # A path in a variable is a path on the hosts, and must not be written to here.
    given = {name: value for name, value in variables.items() if not value.startswith(("/", "~"))}
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(archive) as packed:
            for member in packed:
                with contextlib.suppress(tarfile.FilterError):  # A link that leads out of the copy.
                    packed.extract(member, f"{scratch}/code", filter="data")
        own = {"HF_HOME": f"{scratch}/hub", "SPECJAX_CACHE_DIR": scratch, "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-m", __name__, f"--new-tpu-for={root}"]
        command += [] if use_hub else ["--no-hub"]
        if subprocess.run(command, cwd=f"{scratch}/code", env=kept | given | own).returncode:
            raise InputError("the run would fail on a new TPU, so none was created")


def check(config: "ConfigDict", new_tpu: bool, use_hub: bool) -> None:
    """Opens all that a config names, but for weights, and data sets that must be downloaded."""
    from specjax.checkpoints.checkpoint import DrafterError, open_checkpoint
    from specjax.checkpoints.tokenizers import load_tokenizer
    from specjax.experiments.trainings import outlining, target_of

    for name in possible_paths(config) if new_tpu else ():
        if not Path(name).expanduser().resolve().is_relative_to(Path.cwd()):
            raise InputError(f"a new TPU will not have {name}; ship it, and give a relative path")

    def can_open(name: str) -> bool:
        if "://" in name:  # Only the hosts themselves have the hosts' credentials.
            return not new_tpu
        return use_hub or name.startswith("random:") or os.path.exists(name)

    parts = chosen_parts(config)
    for name in filter(can_open, dict.fromkeys(name for part in parts for name in _models(part))):
        served = target_of(config, name)
        if served is None or can_open(served):
            checkpoint = outlining(config)(name)
        else:
            try:
                checkpoint = open_checkpoint(name)
            except DrafterError:  # It cannot be checked further without its target.
                continue
        if new_tpu:
            _require_weights_on_hub(checkpoint)
        if new_tpu and name in (part.target for part in parts):
            _require_room(checkpoint, config)
    for part in parts:
        if part.tokenizer and can_open(part.tokenizer):
            load_tokenizer(part.tokenizer, for_encoder=False)
        _check_task(config, part, new_tpu)


def _models(part: "ConfigDict") -> Iterator[str]:
    from specjax.experiments.config_fields import NGRAM_ORDERS, models_of, trained_in

    names = models_of(part) if "drafts" in part else [part.target, part.draft]
    return (name for name in names if name and name not in NGRAM_ORDERS and not trained_in(name))


def _check_task(config: "ConfigDict", part: "ConfigDict", new_tpu: bool) -> None:
    from specjax.experiments.tasks import load_configured_task
    from specjax.system.imports import import_named

    name = part.task.name
    if part.task.module:
        import_named(part.task.module)
    if name.startswith("seqio:") or (new_tpu and "://" in name):
        return
    if config.data_dir or name.startswith("file:"):
        count = max(part.timed, part.scored) if "drafts" in part else part.examples
        load_configured_task(config, part.task, count or None, part.task.split)


def _require_weights_on_hub(checkpoint: "Checkpoint") -> None:
    import huggingface_hub

    from specjax.system.locations import reading

    if checkpoint.revision:
        with reading(checkpoint.name):
            repository = checkpoint.name.partition("@")[0]
            files = huggingface_hub.list_repo_files(repository, revision=checkpoint.revision)
        if not any(file.endswith(".safetensors") for file in files):
            raise InputError(f"{checkpoint.name} has no safetensors, and no other format is read")


def _require_room(target: "Checkpoint", config: "ConfigDict") -> None:
    """Checks a lower bound. `--plan` gives the whole need, but takes minutes."""
    import jax.numpy as jnp

    from specjax.checkpoints.fill import weight_bytes
    from specjax.models.precisions import BYTES
    from specjax.planning.hardware import Topology

    topology, dtype = Topology.parse(config.topology), jnp.dtype(config.dtype)
    _, shards = topology.mesh_shape(config.mesh or "model=1")
    needed = weight_bytes(target.config.build(dtype)) / shards
    needed *= BYTES.get(config.quantize, dtype.itemsize) / dtype.itemsize
    if needed > topology.capacity():
        raise InputError(
            f"the weights of {target.name} take {needed / 1e9:.1f} GB on each device of this mesh, "
            f"and a {topology.name} has {topology.capacity() / 1e9:.1f} GB"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--new-tpu-for", metavar="CHECKOUT", type=Path)
    parser.add_argument("--no-hub", action="store_true")
    options = parser.parse_args()
    # An editable install would supply the modules that the copy lacks.
    sys.path[:] = [one for one in sys.path if Path(one).resolve() != options.new_tpu_for]
    arguments = os.fsdecode(Path(".launch/arguments").read_bytes()).split("\0")[:-1]
    try:
        config = experiment.config_of(arguments)
        config.run_code = False  # Whether code can be confined depends on where it will run.
        check(config, new_tpu=bool(options.new_tpu_for), use_hub=not options.no_hub)
    except (InputError, ImportError) as error:
        print(f"On the hosts: {error}\n{ADVICE}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
