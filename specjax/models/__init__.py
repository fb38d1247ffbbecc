"""The networks, as flax.nnx modules whose weights get their values from `checkpoints`."""

from specjax.models.config import Config
from specjax.models.gpt2 import GPT2, GPT2Config
from specjax.models.layers import Norm
from specjax.models.llama import Llama, LlamaConfig
from specjax.models.partitioning import Partitioning
from specjax.models.positions import RopeScaling
from specjax.models.shapes import SHAPES
from specjax.models.speech import AudioPrompt, SpeechConfig
from specjax.models.t5 import T5, T5Config
from specjax.models.transformer import Transformer
from specjax.models.whisper import Whisper, WhisperConfig

__all__ = [
    "GPT2",
    "SHAPES",
    "T5",
    "AudioPrompt",
    "Config",
    "GPT2Config",
    "Llama",
    "LlamaConfig",
    "Norm",
    "Partitioning",
    "RopeScaling",
    "SpeechConfig",
    "T5Config",
    "Transformer",
    "Whisper",
    "WhisperConfig",
]
