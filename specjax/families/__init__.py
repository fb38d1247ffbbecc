"""Model families: how each architecture's checkpoints are read, and how to add another."""

from specjax.families.family import Family, register
from specjax.families.gemma import GEMMA2, GEMMA3, GEMMA3_TEXT
from specjax.families.gpt2 import GPT2
from specjax.families.hf_config import HFConfig
from specjax.families.llama import LLAMA, MISTRAL, QWEN2
from specjax.families.phi3 import PHI3
from specjax.families.qwen3 import QWEN3
from specjax.families.smollm3 import SMOLLM3
from specjax.families.t5 import T5
from specjax.families.whisper import WHISPER

__all__ = [
    "GEMMA2",
    "GEMMA3",
    "GEMMA3_TEXT",
    "GPT2",
    "LLAMA",
    "MISTRAL",
    "PHI3",
    "QWEN2",
    "QWEN3",
    "SMOLLM3",
    "T5",
    "WHISPER",
    "Family",
    "HFConfig",
    "register",
]
