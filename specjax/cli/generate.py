"""`specjax generate`"""

import collections
import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from specjax import cluster
from specjax.cli import options, terminal
from specjax.cli.ending import if_cut_short
from specjax.cli.transcripts import SUBTITLES, TranscriptOptions
from specjax.errors import InputError
from specjax.options.fields import OptionSet
from specjax.options.loading import LOAD, LoadOptions
from specjax.settings import Settings
from specjax.system.progress import making_way, progress

if TYPE_CHECKING:
    from specjax.engine import Request, RequestOutput
    from specjax.engine.tokenizing import RequestTokenizer, TokenizedRequest
    from specjax.tasks.prompt_file import PromptFile

    Requests = list[Request] | PromptFile

logger = logging.getLogger(__name__)


def generate(
    pair: options.Pair,
    source: options.PromptOptions,
    loading: Annotated[LoadOptions, LOAD],
    settings: Annotated[Settings, OptionSet(Settings)],
    transcripts: TranscriptOptions,
    num_samples: Annotated[
        int, options.whole(help="How many completions to sample for each prompt.")
    ] = 1,
    logprobs: Annotated[
        bool, Option("--logprobs", help="Give each token's log-probability.")
    ] = False,
    trace: Annotated[bool, Option("--trace", help="Show where each token came from.")] = False,
    json: options.Json = False,
    profile: options.Profile = None,
) -> None:
    """Complete prompts, or transcribe audio files. In a terminal, text appears as verified."""
    from specjax.cli import tokens
    from specjax.engine.tokenizing import MAX_SAMPLES, samples_of
    from specjax.kernels import quantization_of
    from specjax.options.fields import check_whole
    from specjax.system.locations import as_path, write_atomically

    check_whole("num_samples", num_samples, 1, MAX_SAMPLES)
    if json and transcripts.format not in (None, "json"):
        raise InputError(f"give --json or the format {transcripts.format}, not both")
    transcripts.format = "json" if json else transcripts.format
    json, as_subtitles = transcripts.format == "json", transcripts.format in SUBTITLES
    if transcripts.output and num_samples > 1:
        raise InputError("--output takes one sample of each recording; print several with --json")
    if transcripts.needs_speech and not json and (trace or logprobs):
        raise InputError("subtitles and text files have no place for --trace or --logprobs")
    requests = source.unread(settings.replace(timestamps=settings.timestamps or as_subtitles))
    if not requests:
        raise InputError("give a prompt, or a file of them with --input")
    engine = pair.load(loading)
    tokenizer, recordings = engine.request_tokenizer, []
    if tokenizer.speech:
        recordings = _checked(tokenizer, requests)
    elif transcripts.needs_speech:
        raise InputError("subtitles and --output are for a speech model, and the target is none")
    else:
        engine.require_memory(tokenizer.tokenize_all(requests))
    lossy = {"lossy": True} if quantization_of(engine.target) else {}

    def rows() -> "Iterator[TokenizedRequest]":
        tokenized = recordings or tokenizer.tokenize_all(requests)
        return (sample for row in tokenized for sample in samples_of(row, num_samples))

    files: dict[int, Path] = {}  # Only the leader writes any.
    if recordings:
        cluster.on_leader(lambda: files.update(transcripts.files(list(rows()))))
    if trace and not json:
        tokens.print_legend()

    # Hosts must leave the loop at the same rounds, and only one may have a terminal.
    streaming = cluster.size() == 1 and sys.stdout.isatty() and not (json or trace)
    streaming |= bool(recordings)  # A long recording has an output after every window.
    if profile is not None:  # So that the trace has no compiling in it.
        collections.deque(engine.replace().job(rows(), streaming), maxlen=0)

    def print_whole(output: "RequestOutput") -> None:
        if (completion := output.completion) is None:
            return
        sample = {"sample": output.id % num_samples} if num_samples > 1 else {}
        line = _as_json(output, logprobs, trace) | sample | lossy
        if json and not transcripts.output:
            terminal.print_json(line)
        elif output.id in files:
            write_atomically(as_path(files[output.id]), transcripts.rendered(completion, line))
        elif not (completion.error or transcripts.output):
            print(terminal.printable(transcripts.rendered(completion, line)), end="", flush=True)

    def print_text(output: "RequestOutput") -> None:
        if recordings and not trace and sys.stdout.isatty():  # The bar needs a line of its own.
            end = "" if output.finished else "\n"
            print(terminal.printable(output.text.strip()), end=end, flush=True)
        elif not trace:
            print(terminal.printable(output.text), end="", flush=True)
        if (completion := output.completion) is None:
            return
        as_table = logprobs or completion.details or completion.top_logprobs
        details = tokenizer.describe(output.request, completion) if trace or as_table else []
        if trace:
            tokens.print_trace(details, completion)
        else:  # With no tokenizer, the ids are all there is to show.
            print(*(completion.tokens if engine.tokenizer is None else ()), flush=True)
        if as_table:
            tokens.print_table(details, completion)

    def print_waiting() -> None:
        # Only a JSON line says which prompt it is for, so text cannot go after a gap.
        for output in job.finished_early():
            (print_whole if is_whole else _note_finished)(output)

    job, status, is_whole = engine.job(rows(), streaming), 0, json or transcripts.needs_speech
    title = "Transcribing" if recordings else "Generating"
    work = sum(row.seconds for row in recordings) or len(requests)
    with if_cut_short(print_waiting), options.profiling(profile), contextlib.ExitStack() as shown:
        advance = shown.enter_context(progress(title, num_samples * work))
        for output in job:
            advance(output.seconds if recordings else output.finished)
            if streaming and not recordings:  # From here on, the text itself shows the progress.
                shown.close()
            with making_way():
                (print_whole if is_whole else print_text)(output)
            if output.completion and output.completion.finish_reason == "error":
                status = max(status, 2 if output.completion.error else 1)
    if status:
        raise typer.Exit(status)


def _checked(tokenizer: "RequestTokenizer", requests: "Requests") -> "list[TokenizedRequest]":
    """Reads every recording once. A bad one costs only its own row, unless it is the only one."""
    rows = []
    with progress("Reading the audio", len(requests)) as advance:
        for row in tokenizer.tokenize_all(requests, tolerant=True):
            rows.append(row)
            advance(1)
    if len(rows) == 1 and rows[0].unreadable:
        raise rows[0].unreadable
    return rows


def _note_finished(output: "RequestOutput") -> None:
    assert output.completion is not None
    logger.info(
        "Prompt %r had ended: %s", output.request.id, output.text or output.completion.tokens
    )


def _as_json(output: "RequestOutput", logprobs: bool, trace: bool) -> dict[str, Any]:
    completion, window = output.completion, output.request.audio
    assert completion is not None
    names = ["id", "text", "tokens", "finish_reason", "rounds", "drafted", "accepted", "seed"]
    line = {name: getattr(completion, name) for name in names}
    if logprobs:
        line["logprobs"] = completion.logprobs
    if trace:
        line["origins"] = [origin.name.lower() for origin in completion.origins]
        line["rejected_tokens"] = completion.rejected_tokens
    names = ["top_logprobs", "details", "language", "duration", "segments", "error"]
    optional = {name: getattr(completion, name) for name in names}
    source = window.recording.audio if window else output.request.unreadable
    optional["audio"] = source and source.name
    return line | {name: value for name, value in optional.items() if value is not None}
