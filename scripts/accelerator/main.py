"""Checks and times specjax on this machine's accelerator, from a clone and with no network.

Weights are random and acceptance is SIMULATED at a set rate. So the rounds' times are measured,
and a speed-up is what a real pair with that rate would get. Each result is a line of JSON.

  exact     greedy equality in float32, the sampled law, a tree, refilling, seeds and training
  speed     one pair and prompt length: plain, a fixed K and auto; greedy and top-p; a profile
  peer      our plain step beside transformers', eager and compiled with its static cache
  choice    something that only a card can settle, each way in a process of its own
  list      prints the command for every part

With no part, it runs `exact`, and `speed` at batch 1 for each family. The status is 1 if a check
failed, and 3 if the time ran out; compiled programs are kept, so a second try gets further.
"""

import argparse
import importlib
import itertools
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from scripts.accelerator.output import in_a_process, time_limit

FAMILIES, T5_DRAFTS = ("t5", "llama"), ("small", "base", "large")
PROMPTS, BATCHES = (64, 2000), (1, 8, 32)
CHOICES = ("graphs", "attention", "matmul", "small-attention", "int8-draft", "collectives")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "bench_accelerator", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("part", nargs="?", choices=("exact", "speed", "peer", "choice", "list"))
    add("--only", choices=FAMILIES, help="T5-XXL (the default for a part), or Llama 8B with the 1B")
    add("--draft", choices=T5_DRAFTS, default="small", help="for T5")
    add("--prompt-tokens", type=int, default=PROMPTS[0])
    add("--batch", type=int, action="append", help="repeatable; by default 1")
    add("--choice", choices=CHOICES, default=CHOICES[0])
    add("--way", help=argparse.SUPPRESS)
    add("--alpha", type=float, default=0.75)
    add("--k", type=int, default=5, choices=range(1, 17), metavar="1..16")
    add("--new-tokens", type=int, default=128)
    add("--kernel", default="auto")
    add("--mesh", help="such as model=4; by default one device")
    add("--peer-python", default=sys.executable, help="one that has torch and transformers")
    add("--minutes", type=float, default=7.5, help="the limit for one part")
    add("--tiny", action="store_true", help="tiny models, to rehearse on a CPU")
    return parser


def every_part() -> Iterator[str]:
    """The ones that matter most come first."""
    yield "exact"
    pairs = ["--only t5", "--only llama", *(f"--only t5 --draft {size}" for size in T5_DRAFTS[1:])]
    yield from (f"{part} {pair}" for part in ("speed", "peer") for pair in pairs[:2])
    yield from (f"choice --choice {choice}" for choice in CHOICES[:-1])
    yield "choice --choice attention --only llama --prompt-tokens 2000 --batch 8"
    cells = itertools.product(pairs, PROMPTS, BATCHES)
    for pair, prompt, batch in cells:
        if pair not in pairs[:2] or (prompt, batch) != (PROMPTS[0], 1):
            yield f"speed {pair} --prompt-tokens {prompt} --batch {batch}"
    yield from (f"peer {pair} --prompt-tokens 2000 --batch 8" for pair in pairs[:2])


def main(argv: Sequence[str]) -> int:
    options = (arguments := parser()).parse_args(argv)
    options.batch, options.argv = options.batch or [1], list(argv)
    if min(options.prompt_tokens, options.new_tokens, options.minutes, *options.batch) <= 0:
        arguments.error("--prompt-tokens, --new-tokens, --batch and --minutes must be above 0")
    if options.part == "list":
        rest = shlex.join(word for word in argv if word != "list")
        for part in [*every_part(), *["choice --choice collectives"] * bool(options.mesh)]:
            print(f"scripts/bench_accelerator {part} {rest}".strip())
        return 0
    os.environ.setdefault("SPECJAX_CACHE_DIR", str(Path(__file__).parents[2] / ".cache"))
    if options.part is None:
        families = [options.only] if options.only else FAMILIES
        parts = [["exact"], *(["speed", f"--only={family}"] for family in families)]
        return max(in_a_process([*part, *argv])[0] for part in parts)

    from specjax import InputError

    try:
        with time_limit(options.minutes):
            return importlib.import_module(f"scripts.accelerator.{options.part}").run(options)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
