"""The host side: text, shape buckets, stop strings and streaming, around the compiled loop."""

from specjax.engine.completion import Completion
from specjax.engine.engine import Engine
from specjax.engine.loading import load
from specjax.engine.request import Request, Settings
from specjax.engine.scheduler import Update

__all__ = ["Completion", "Engine", "Request", "Settings", "Update", "load"]
