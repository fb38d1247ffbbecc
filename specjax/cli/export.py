"""`specjax export`"""

from typing import Annotated

from typer import Argument, Option

from specjax.cli import terminal


def export(
    folder: Annotated[str, Argument(metavar="FOLDER", help="A trained model, or trained heads.")],
    output: Annotated[str, Option(metavar="DIR", help="A new or empty local folder.")],
    target: Annotated[
        str | None,
        Option(metavar="NAME", help="The heads' target, if it has moved or they are published."),
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME", help="A tokenizer for a model that has none.")
    ] = None,
) -> None:
    """Write a model for transformers, or EAGLE-3 or DFlash heads for vLLM, as safetensors."""
    from specjax.checkpoints.export import export

    print(terminal.printable(f"Wrote {export(folder, output, target=target, tokenizer=tokenizer)}"))
