"""Exact speculative decoding in JAX.

    engine = specjax.load("google-t5/t5-large", draft="google-t5/t5-small")
    print(engine.generate("translate English to German: Good morning.").text)

The pure layer beneath is `specjax.core`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from specjax.errors import InputError

if TYPE_CHECKING:
    from specjax import audio, cluster, core, drafters, families, tasks, testing
    from specjax.audio import Audio
    from specjax.checkpoints import load_model, save_model
    from specjax.checkpoints.export import export
    from specjax.core import theory
    from specjax.engine import Completion, Engine, Request, RequestOutput, Scheduler, Settings
    from specjax.experiments.frames import to_frame
    from specjax.experiments.results import Summary
    from specjax.experiments.sweep import sweep
    from specjax.factory import load, t5x
    from specjax.measure import acceptance_by_rank, bench, check, tune
    from specjax.models import Partitioning
    from specjax.planning import plan
    from specjax.training import train

__all__ = [
    "Audio",
    "Completion",
    "Engine",
    "InputError",
    "Partitioning",
    "Request",
    "RequestOutput",
    "Scheduler",
    "Settings",
    "Summary",
    "acceptance_by_rank",
    "audio",
    "bench",
    "check",
    "cluster",
    "core",
    "drafters",
    "export",
    "families",
    "load",
    "load_model",
    "plan",
    "save_model",
    "sweep",
    "t5x",
    "tasks",
    "testing",
    "theory",
    "to_frame",
    "train",
    "tune",
]

_MODULES = {name: name for name in ("cluster", "core", "drafters", "families", "tasks", "testing")}
_MODULES |= {"audio": "audio", "t5x": "factory.t5x", "theory": "core.theory"}
_HOMES = {
    "Audio": "audio",
    "Partitioning": "models",
    "export": "checkpoints.export",
    "load": "factory",
    "load_model": "checkpoints",
    "save_model": "checkpoints",
    "Summary": "experiments.results",
    "sweep": "experiments.sweep",
    "to_frame": "experiments.frames",
    "plan": "planning",
    "train": "training",
    "acceptance_by_rank": "measure",
    "bench": "measure",
    "check": "measure",
    "tune": "measure",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `specjax --help` does not wait for JAX."""
    if name not in __all__:
        raise AttributeError(f"module 'specjax' has no attribute {name!r}")
    try:
        module = importlib.import_module(f"specjax.{(_MODULES | _HOMES).get(name, 'engine')}")
    except AttributeError as error:  # Python would take it to mean that `name` does not exist.
        raise ImportError(f"specjax.{name} cannot be imported: {error}") from error
    return module if name in _MODULES else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
