"""`bench --report`: one self-contained page, with the speed-up, the check and sample outputs."""

import importlib.resources
import os
from collections.abc import Sequence

import jinja2

from specjax.checkpoints import Tokenizer
from specjax.engine import Engine, Request
from specjax.engine.token_details import as_html
from specjax.engine.tokenizing import TokenizedRequest
from specjax.errors import InputError
from specjax.measure.benchmark import BenchReport
from specjax.measure.exactness import CheckReport
from specjax.measure.verdict import verdict
from specjax.system.locations import Location, as_path, reading

SAMPLES = 4
_MARK = b'<meta name="generator" content="specjax">'


def require_free(file: Location) -> None:
    """Refuses a path that cannot take a page, or that holds anything but an earlier one."""
    path = as_path(file)
    with reading(path):
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir():
            raise InputError(f"{path} is a folder, and a file is needed")
        if path.exists() and path.stat().length:
            with path.open("rb") as old:
                if _MARK not in old.read(1000):
                    raise InputError(f"{path} exists and is not a report; name another file")


def page(
    title: str, engine: Engine, requests: Sequence[Request], bench: BenchReport, check: CheckReport
) -> str:
    """Returns the page's HTML. It decodes the first few requests, with the draft and without."""
    some, tokenizer = list(requests[:SAMPLES]), engine.tokenizer
    plain, drafted = (one.generate(some) for one in (engine.replace(drafter=None), engine))
    samples = [
        {
            "prompt": _shown(row, tokenizer),
            "plain": slow.text if tokenizer else " ".join(map(str, slow.tokens)),
            "coloured": as_html(engine.request_tokenizer.describe(row, fast)),
            "same": slow.tokens == fast.tokens,
            "is_sampled": row.settings.temperature > 0,
            "counts": fast,
        }
        for row, slow, fast in zip(engine.encode(some), plain, drafted, strict=True)
    ]
    source = importlib.resources.files("specjax.measure").joinpath("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    return template.render(
        title=title, bench=bench, check=check, verdict=verdict(check), samples=samples
    )


def _shown(row: TokenizedRequest, tokenizer: Tokenizer | None) -> str:
    if window := row.audio:
        name = os.path.basename(window.recording.audio.name)
        return f"{name}, from {window.seconds_at(0):.0f} s"
    return tokenizer.decode(row.prompt) if tokenizer else " ".join(map(str, row.prompt))
