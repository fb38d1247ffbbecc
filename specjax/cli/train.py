"""`specjax train`"""

import shlex
from typing import Annotated, Any, cast

from typer import Option

from specjax.cli import options, terminal
from specjax.options.fields import OptionSet
from specjax.options.loading import LoadOptions
from specjax.options.training import TrainingOptions
from specjax.settings import GUIDING, Settings

_LOADING = OptionSet(
    LoadOptions,
    only=("dtype", "kernel", "tokenizer", "generation_config", "mesh", "draft_sharding"),
)


def train(
    target: options.Target,
    input: Annotated[
        str, Option(metavar="FILE", help="The prompts. A row's field `target` is its reference.")
    ],
    output: Annotated[str, Option(metavar="DIR", help="A new folder, or one to resume.")],
    recipe: Annotated[TrainingOptions, OptionSet(TrainingOptions)],
    settings: Annotated[Settings, OptionSet(Settings, without=GUIDING)],
    loading: Annotated[LoadOptions, _LOADING],
    draft: Annotated[
        str | None, Option(metavar="NAME", help="The model, or trained heads, to start from.")
    ] = None,
    method_option: Annotated[
        list[str] | None, options.keyword(help="An argument for the heads' build. Repeatable.")
    ] = None,
    cache: Annotated[
        str | None,
        Option(metavar="DIR", help="Keep the target's outputs there for other runs; or none."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Train a draft for a target. After an interruption, the same command resumes the run."""
    from specjax import training
    from specjax.tasks.prompt_file import read_with_references
    from specjax.training.payoff import PAYS_FROM

    requests, references = read_with_references(input, settings)
    done = training.train(
        target,
        requests,
        output,
        draft=None if draft == "none" else draft,
        references=references,
        settings=settings,
        cache=True if cache is None else cache != "none" and cache,
        method_options=dict(cast(Any, method_option or ())),
        **_LOADING.select(vars(loading)),
        **vars(recipe),
    )
    if json:
        terminal.print_json(done)
        return
    first, last = done.metrics[0], done.metrics[-1]
    measure, folder = "alpha" if "alpha" in last else "accuracy", shlex.quote(done.folder)
    print(f"{done.steps} steps on {done.tokens} tokens in {done.seconds:.0f} s")
    print(f"Held-out {measure}: {first[measure]:.3f} before, {last[measure]:.3f} after")
    if (speedup := done.estimated_speedup) is None:
        print(terminal.printable(f"Use it with --target {folder}"))
    elif speedup < PAYS_FROM:
        terminal.print_wrapped(
            f"This draft does not pay yet: from its alpha and its size, its speed-up is estimated "
            f"at {speedup:.2f}x. Train for longer or on more prompts, or choose a smaller draft."
        )
    else:
        print(f"This draft should pay: its speed-up is estimated at {speedup:.2f}x. To measure it:")
        command = f"specjax bench --target {shlex.quote(target)} --draft {folder}"
        print(terminal.printable(f"  {command}"))
