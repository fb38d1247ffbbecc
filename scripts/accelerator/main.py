"""Checks and times specjax on this machine's accelerator, from a clone and with no network.

Weights are random and acceptance is SIMULATED at a set rate. So the rounds' times are measured,
and a speed-up is what a real pair with that rate would get. Each result is a line of JSON.

  exact     greedy equality in float32, the sampled law, a tree, refilling, seeds and training
  speed     one pair and prompt length: plain, a fixed K and auto; greedy and top-p; a profile
  peer      our plain step beside transformers', eager and compiled with its static cache
  choice    something that only a card can settle, each way in a process of its own
  list      prints the command for every part

With no part, it runs `exact`, and greedy `speed` for each family. The status is 1 if a check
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
PROMPTS, BATCHES, SAMPLINGS = (64, 2000), (1, 8, 32), ("greedy", "top-p")
CHOICES = (
    "graphs",
    "dispatch",
    "attention",
    "matmul",
    "small-attention",
    "int8-draft",
    "collectives",
)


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
    add("--sampling", choices=SAMPLINGS, action="append", help="by default both")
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


def every_part(options: argparse.Namespace) -> Iterator[str]:
    """The ones that matter most come first."""
    families = [options.only] if options.only else FAMILIES
    pairs = [f"--only {family}" for family in families]
    larger_drafts = [f"--only t5 --draft {size}" for size in T5_DRAFTS[1:] if "t5" in families]
    cells = [
        f"speed {pair} --prompt-tokens {prompt} --batch {batch} --sampling {sampling}"
        for prompt, batch, sampling, pair in itertools.product(
            PROMPTS, BATCHES, SAMPLINGS, pairs + larger_drafts
        )
    ]
    yield f"exact {pairs[0]}" if options.only else "exact"
    yield from cells[: len(pairs)]
    yield from (f"peer {pair}" for pair in pairs if not options.mesh)
    for choice in CHOICES:
        if choice != "collectives" or options.mesh:
            # Only over a long text do its ways differ.
            longer = " --prompt-tokens 2000" * (choice == "small-attention")
            yield f"choice {pairs[0]} --choice {choice}{longer}"
    yield f"choice {pairs[-1]} --choice attention --prompt-tokens 2000 --batch 8"
    yield from cells[len(pairs) :]
    yield from (f"peer {pair} --prompt-tokens 2000 --batch 8" for pair in pairs if not options.mesh)


def _list(options: argparse.Namespace) -> None:
    shared = ("alpha", "k", "new_tokens", "kernel", "mesh", "peer_python", "minutes")
    changed = {
        name: value
        for name in shared
        if (value := vars(options)[name]) != parser().get_default(name)
    }
    rest = [f"--{name.replace('_', '-')}={value}" for name, value in changed.items()]
    for part in every_part(options):
        print(
            shlex.join(
                ["scripts/bench_accelerator", *part.split(), *rest, *["--tiny"] * options.tiny]
            )
        )


def main(argv: Sequence[str]) -> int:
    options = (arguments := parser()).parse_args(argv)
    options.batch, options.argv = options.batch or [1], list(argv)
    if min(options.prompt_tokens, options.new_tokens, options.minutes, *options.batch) <= 0:
        arguments.error("--prompt-tokens, --new-tokens, --batch and --minutes must be above 0")
    if options.part == "list":
        _list(options)
        return 0
    os.environ.setdefault("SPECJAX_CACHE_DIR", str(Path(__file__).parents[2] / ".cache"))
    if options.part is None:
        families = [options.only] if options.only else FAMILIES
        parts = [
            ["exact"],
            *(["speed", f"--only={family}", "--sampling=greedy"] for family in families),
        ]
        statuses = [in_a_process([*part, *argv])[0] for part in parts]
        return min(filter(None, statuses), default=0)  # A failed check outranks the time limit.

    from specjax import InputError

    try:
        with time_limit(options.minutes):
            return importlib.import_module(f"scripts.accelerator.{options.part}").run(options)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
