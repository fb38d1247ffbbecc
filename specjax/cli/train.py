"""`specjax train`"""

import dataclasses
import shlex
from typing import Annotated

from typer import Option

from specjax import defaults
from specjax.cli import options, terminal
from specjax.cli.options import real, whole


@dataclasses.dataclass
class RecipeOptions:
    method: Annotated[str, Option(metavar="NAME", help="distill, medusa, eagle or finetune.")] = (
        "distill"
    )
    steps: Annotated[int, whole(help="By default, three passes over the prompts.")] = 0
    minutes: Annotated[float, real(help="Train for this long instead.")] = 0.0
    loss: Annotated[str, Option(metavar="NAME", help="fkl, rkl, jsd or tvd.")] = "fkl"
    data: Annotated[
        str, Option(metavar="NAME", help="Whose text: target (default), draft, reference or mix.")
    ] = ""
    layers: Annotated[
        str, Option(metavar="I,J,...", help="Start from these layers of the draft, or the target.")
    ] = ""
    encoder_layers: Annotated[str, Option(metavar="I,J,...", help="The same for an encoder.")] = ""
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Keep the shape, and start from random weights.")
    ] = False
    k: Annotated[int, whole("--k", help="Medusa's heads (4), or EAGLE's unrolled steps (3).")] = 0
    draft_vocab: Annotated[int, whole(help="The frequent tokens that heads may propose.")] = 0
    batch_size: Annotated[int, whole(help="Prompts in a batch.")] = defaults.TRAINING_BATCH_SIZE
    accumulate: Annotated[int, whole(help="Batches in a step.")] = 1
    learning_rate: Annotated[
        float, real(help="The peak, relative to a weight's size; by default, by what is trained.")
    ] = 0.0
    warm_up: Annotated[float, real(help="The share of the run that leads up to it.")] = 0.05
    clip: Annotated[float, real(help="The gradient's greatest norm; 0 is off.")] = 1.0
    top_logits: Annotated[
        int, whole(help="How many of the target's likeliest tokens are learnt one by one.")
    ] = defaults.TOP_LOGITS
    held_out: Annotated[int, whole(help="Prompts kept back to measure on; at most a fifth.")] = (
        defaults.HELD_OUT
    )
    evaluations: Annotated[int, whole(help="How often to measure, and save a checkpoint.")] = 10
    save_minutes: Annotated[float, real(help="Also save one at least this often.")] = 5.0


def train(
    target: options.Target,
    input: Annotated[
        str, Option(metavar="FILE", help="Prompts; the field `target` may hold a reference.")
    ],
    output: Annotated[str, Option(metavar="DIR", help="A new folder, or one to resume.")],
    recipe: RecipeOptions,
    decoding: options.DecodingOptions,
    draft: Annotated[
        str | None, Option(metavar="NAME", help="The model, or trained heads, to start from.")
    ] = None,
    max_new_tokens: options.MaxNewTokens = defaults.MAX_NEW_TOKENS,
    cache: Annotated[
        str | None, Option(metavar="DIR", help="Keep the target's work there for later; or none.")
    ] = None,
    dtype: options.Dtype = "bfloat16",
    kernel: options.Kernel = "auto",
    tokenizer: options.TokenizerName = None,
    mesh: options.Mesh = None,
    draft_sharding: options.DraftSharding = "auto",
    json: options.Json = False,
) -> None:
    """Train a draft for a target. After a kill, the same command goes on where it was."""
    from specjax import training
    from specjax.tasks.prompt_file import read_with_references

    layers = {
        name: options.numbers(getattr(recipe, name), int, name, "0,5,11")
        for name in ("layers", "encoder_layers")
    }
    settings = decoding.settings(max_new_tokens)
    requests, references = read_with_references(input, settings)
    done = training.train(
        target,
        requests,
        output,
        draft=None if draft == "none" else draft,
        references=references,
        settings=settings,
        cache=True if cache is None else cache != "none" and cache,
        dtype=dtype,
        kernel=kernel,
        tokenizer=tokenizer,
        mesh=mesh,
        draft_sharding=draft_sharding,
        **vars(recipe) | layers,
    )
    if json:
        terminal.print_json(done)
        return
    first, last = done.metrics[0], done.metrics[-1]
    measure, use = ("alpha", "--draft") if "alpha" in last else ("accuracy", "--target")
    print(f"{done.steps} steps on {done.tokens} tokens in {done.seconds:.0f} s")
    print(f"Held-out {measure}: {first[measure]:.3f} before, {last[measure]:.3f} after")
    print(terminal.printable(f"Use it with {use} {shlex.quote(done.folder)}"))
