"""The digests that identify a run's prompts, and the files of the teacher's cache."""

import dataclasses
import json
from collections.abc import Sequence

import numpy as np

from specjax.checkpoints.families import config_to_json
from specjax.engine.tokenizing import TokenizedRequest
from specjax.models import Config
from specjax.system.digests import canonical, digest, sha256
from specjax.training import format_1

FORMAT_VERSION = 2


def prompts_digest(requests: Sequence[TokenizedRequest], references: Sequence[list[int]]) -> str:
    """Identifies a run's prompts, their settings and their references."""
    return digest({"requests": list(map(_request, requests)), "references": references})


@dataclasses.dataclass(frozen=True)
class CacheKeys:
    """Names cache files by all that decides their content, so that runs can share a folder.

    Each method returns the name in format 2, and then the name in format 1.
    """

    config: Config
    checksum: int  # Of the target's weights.
    is_native: bool
    top_logits: int
    temperature: float

    def decoded(self, requests: Sequence[TokenizedRequest], batch_size: int) -> list[str]:
        """Names the teacher's outputs on the text that it decodes for `requests`."""
        old = [(one.prompt, format_1.fields_of(one.settings), one.end_tokens) for one in requests]
        inputs = {"batch_size": batch_size, "requests": list(map(_request, requests))}
        return self._names(inputs, (batch_size, old))

    def scored(self, arrays: Sequence[np.ndarray]) -> list[str]:
        """Names its outputs on given text: the ids and lengths of the prompts, then the outputs."""
        return self._names({"text": arrays}, [array.tolist() for array in arrays])

    def _names(self, inputs: dict[str, object], format_1_inputs: object) -> list[str]:
        key = {
            "format_version": FORMAT_VERSION,
            "family": config_to_json(self.config)["family"],
            "config": self.config,
            "checksum": self.checksum,
            "is_native": self.is_native,
            "top_logits": self.top_logits,
            "temperature": self.temperature,
        }
        target = f"{format_1.repr_of(self.config)} {self.checksum} {self.is_native}"
        old = [1, target, (self.top_logits, self.temperature, format_1_inputs)]
        return [digest(key | inputs)[:32], sha256(json.dumps(old, default=canonical))[:32]]


def _request(request: TokenizedRequest) -> dict[str, object]:
    fields = {"prompt": request.prompt, "settings": request.settings, "end": request.end_tokens}
    return fields | ({"audio": request.audio} if request.audio else {})
