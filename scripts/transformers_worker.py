"""The peer's side of bench_transformers.py: a JSON request a line in, a JSON answer a line out."""

import json
import sys
import time

import torch
import transformers


def main(target: str, draft: str, dtype: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    seq2seq = transformers.AutoConfig.from_pretrained(target).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    model, assistant = (kind.from_pretrained(name, dtype=dtype).eval() for name in (target, draft))
    for line in sys.stdin:
        request = json.loads(line)
        ids = torch.tensor([request["prompt"]])
        started = time.perf_counter()
        with torch.inference_mode():
            output = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                assistant_model=assistant,
                do_sample=False,
                max_new_tokens=request["max_new_tokens"],
            )
        seconds = time.perf_counter() - started
        tokens = output[0, 1 if seq2seq else ids.shape[1] :].tolist()
        answer = {"seconds": seconds, "tokens": tokens, "version": transformers.__version__}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
