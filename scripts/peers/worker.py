"""Runs in the peers' environment: a JSON request a line in, a JSON answer a line out."""

import importlib.metadata
import json
import sys
import time
from collections.abc import Callable
from typing import Any

Generate = Callable[[list[int], int], list[int]]


def with_transformers(
    target: str, threads: int, dtype: str, draft: str = "", k: int = 0, lookup: int = 0
) -> Generate:
    import torch
    import transformers

    torch.set_num_threads(threads)
    seq2seq = transformers.AutoConfig.from_pretrained(target).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(target, dtype=dtype).eval()
    options: dict[str, Any] = {"prompt_lookup_num_tokens": lookup} if lookup else {}
    if draft:
        options["assistant_model"] = assistant = kind.from_pretrained(draft, dtype=dtype).eval()
        if k:  # In place of its own schedule.
            assistant.generation_config.num_assistant_tokens = k
            assistant.generation_config.num_assistant_tokens_schedule = "constant"

    @torch.inference_mode()
    def generate(prompt: list[int], limit: int) -> list[int]:
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)
        output = model.generate(
            ids, attention_mask=mask, do_sample=False, max_new_tokens=limit, **options
        )
        return output[0, 1 if seq2seq else len(prompt) :].tolist()

    return generate


def with_ctranslate2(target: str, threads: int, dtype: str, converted: str) -> Generate:
    import ctranslate2
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    translator = ctranslate2.Translator(converted, compute_type=dtype, intra_threads=threads)

    def generate(prompt: list[int], limit: int) -> list[int]:
        source = [tokenizer.convert_ids_to_tokens(prompt)]
        [result] = translator.translate_batch(
            source, beam_size=1, max_decoding_length=limit, return_end_token=True
        )
        return tokenizer.convert_tokens_to_ids(result.hypotheses[0])

    return generate


def main(peer: str, options: str) -> None:
    loaders: dict[str, Callable[..., Generate]] = {
        "transformers": with_transformers,
        "ctranslate2": with_ctranslate2,
    }
    generate, version = loaders[peer](**json.loads(options)), importlib.metadata.version(peer)
    for line in sys.stdin:
        started = time.perf_counter()
        tokens = generate(*json.loads(line))
        answer = {"seconds": time.perf_counter() - started, "tokens": tokens, "version": version}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
