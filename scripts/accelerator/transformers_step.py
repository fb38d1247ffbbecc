"""Times a decoding step of transformers' `generate`, with random weights in bfloat16.

It runs by itself, in any Python that has torch and transformers. Its one argument is JSON.
"""

import json
import statistics
import sys
import time
from typing import Any

import torch
import transformers


class Clock:
    """A streamer, which `generate` calls with the prompt, and then with each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def ms_per_step(model: Any, prompts: Any, new_tokens: int, **options: Any) -> float:
    """From the first token to the last: the median of three runs, after two that compile."""
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts), "pad_token_id": 0}
    runs = []
    for _ in range(5):
        model.generate(**inputs, **lengths, do_sample=False, streamer=(clock := Clock()), **options)
        runs.append(1e3 * (clock.times[-1] - clock.times[1]) / (len(clock.times) - 2))
    return statistics.median(runs[2:])


def main(job: dict[str, Any]) -> int:
    if not (torch.cuda.is_available() or job["may_use_cpu"]):
        print("Error: torch sees no GPU", file=sys.stderr)
        return 2
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.AutoConfig.for_model(**job["config"])
    seq2seq, causal = transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForCausalLM
    with torch.device(device):
        kind = seq2seq if config.is_encoder_decoder else causal
        model = kind.from_config(config, dtype=torch.bfloat16).eval()
    prompts = torch.randint(3, 259, (job["batch"], job["prompt_tokens"]), device=device)
    compiling = transformers.CompileConfig()
    compiling._compile_all_devices = True  # By itself it compiles only on a GPU.
    static = {"cache_implementation": "static", "compile_config": compiling}
    for mode, options in {"eager": {}, "compiled, static cache": static}.items():
        result: dict[str, Any] = {
            "engine": f"transformers {transformers.__version__}",
            "mode": mode,
        }
        try:
            result["ms_per_step"] = ms_per_step(model, prompts, job["new_tokens"], **options)
            result["compiled"] = hasattr(model, "_compiled_call")
        except Exception as error:  # Whatever one mode raises, the other's figure still counts.
            result["failed"] = f"{type(error).__name__}: {error}"[:300]
        print(json.dumps(result), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
