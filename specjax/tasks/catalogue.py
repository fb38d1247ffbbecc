"""The built-in tasks, by name."""

import collections
import concurrent.futures
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specjax.errors import InputError
from specjax.factory.factories import import_factory
from specjax.options.fields import SWITCH, check_whole, is_number
from specjax.settings import Settings
from specjax.system import machine
from specjax.system.imports import is_import_name
from specjax.tasks import data_sets, metrics, templates
from specjax.tasks.metrics import Score
from specjax.tasks.prompt_file import PromptFile
from specjax.tasks.row_settings import from_json
from specjax.tasks.sandbox import Limits, Sandbox, open_sandbox
from specjax.tasks.task import Answers, Example, Metric, PromptTemplate, Task

# Each of these starts something that comes after the function.
CODE_STOPS = ("\nclass", "\ndef", "\n#", "\nif", "\nprint")
SHOT_SETS = 8
_TEXT_METRICS = {
    "bleu": metrics.bleu,
    "rouge": metrics.rouge,
    "exact_match": metrics.exact_match,
    "final_number": metrics.gsm8k_accuracy,
    "wer": metrics.word_error_rate,
}
_TEXT_TASKS = {
    "wmt_ende": (data_sets.WMT_ENDE, templates.TRANSLATE, "bleu"),
    "cnn_dailymail": (data_sets.CNN_DAILYMAIL, templates.HIGHLIGHTS, "rouge"),
    "xsum": (data_sets.XSUM, templates.ONE_SENTENCE, "rouge"),
    "gsm8k": (data_sets.GSM8K, templates.SOLVE, "final_number"),
}
_CODE_TASKS = {"humaneval": data_sets.HUMANEVAL, "mbpp": data_sets.MBPP}
TASKS = (*_TEXT_TASKS, *_CODE_TASKS, "spec_bench", "mt_bench", "speech", "file:PATH")


def load_task(
    name: str,
    style: str = "plain",
    *,
    split: str = "test",
    count: int | None = None,
    allow_fewer: bool = False,
    seed: int = 0,
    data_dir: str | Path | None = None,
    home: str | None = None,
    shots: int = 1,
    metric: str | Callable[[str, str], float] | None = None,
    run_code: Limits | bool = False,
    allow_unconfined_code: bool = False,
) -> Task:
    """Loads a built-in task, or a file of prompts as a task.

    Args:
        name: One of `TASKS`.
        style: The prompt template: "t5", "flan", "few_shot", "chat" or "plain".
        split: "test", "validation" or "train", where the data set has it.
        count: How many examples to draw, evenly over any categories; None takes all, in order.
            A smaller count gives the first of the same examples.
        allow_fewer: Whether a split with fewer than `count` examples is taken whole, not refused.
        seed: Chooses the examples, and the solved ones of a few-shot prompt.
        data_dir: A folder of JSON Lines files to read, in place of a download.
        home: A mirror to download from, in place of the data set's public home.
        shots: How many solved examples come before each prompt, in the style "few_shot".
        metric: For a file only, against each row's `target`: "bleu", "rouge", "exact_match",
            "final_number" or "wer"; or a `function(answer, reference)`, itself or as
            "package.module:name", whose mean is the score.
        run_code: Whether generated code may be run, or the `Limits` to run it under. HumanEval
            has no metric without it.
        allow_unconfined_code: Whether it may run with all of the user's rights, on a machine
            that cannot confine it.

    Returns:
        The task, whose `requests` are for an engine and whose `score` is for the answers.

    Raises:
        InputError: If an argument is bad, the data cannot be read, or code cannot be confined.
    """
    if not isinstance(name, str):
        raise InputError(f"a task's name must be text, one of {', '.join(TASKS)}; not {name!r}")
    seed = check_whole("seed", seed, 0, 2**63 - 1)
    count = None if count is None else check_whole("the count of examples", count, 1, 2**31 - 1)
    if metric is not None and not name.startswith("file:"):
        raise InputError(f"metric is only for a file; not {metric!r} for {name}")
    SWITCH.checked("allow_unconfined_code", allow_unconfined_code)
    if not isinstance(run_code, Limits):
        SWITCH.checked("run_code, unless it is a Limits,", run_code)
    template = templates.make_template(None, style)
    if name in _TEXT_TASKS:
        data, phrases, metric = _TEXT_TASKS[name]
        solved: list[list[Example]] = []
        if style == "few_shot" and shots:
            if split == "train":
                raise InputError("the few-shot examples come from the split 'train'; use another")
            train = data.load("train", data_dir, home)
            check_whole("shots", shots, 1, len(train))
            sets = min(SHOT_SETS, len(train) // shots)
            drawn = _sample(train, sets * shots, seed)
            solved = [drawn[first::sets] for first in range(sets)]
        examples = data.load(split, data_dir, home)
        template = templates.make_template(phrases, style, solved)
    elif name in _CODE_TASKS:
        if style == "chat" and run_code:
            raise InputError(f"{name} is scored as plain code, so its style cannot be 'chat'")
        examples = _CODE_TASKS[name].load(split, data_dir, home)
        plain = PromptTemplate(stop=CODE_STOPS, before_indent=True)
        template = templates.WRITE_CODE if style == "chat" else plain
    elif name == "spec_bench":
        examples = data_sets.SPEC_BENCH.load(split, data_dir, home)
    elif name == "mt_bench":
        questions = data_sets.SPEC_BENCH.load(split, data_dir, home)
        examples = [dataclasses.replace(e, category=None) for e in questions if e.category == name]
        if not examples:
            raise InputError("this copy of Spec-Bench has none of MT-Bench's questions")
    elif name == "speech":
        if not data_dir:
            raise InputError(
                f"speech is read from speech_{split}.jsonl in a data_dir, with the fields audio "
                "and target; scripts/speech_data DIR makes such a folder"
            )
        examples, metric = _from_file(f"{data_dir}/speech_{split}.jsonl", split != "train"), "wer"
    elif name.startswith("file:"):
        examples = _from_file(name.removeprefix("file:"), needs_reference=metric is not None)
    else:
        raise InputError(f"unknown task {name!r}; the tasks are {', '.join(TASKS)}")

    if count is not None:
        examples = _sample(examples, min(count, len(examples)) if allow_fewer else count, seed)
    scorer: Metric | None = None
    if metric is not None:
        scorer = functools.partial(_against_references, _text_metric(metric))
    elif name == "humaneval" and run_code:
        limits = run_code if isinstance(run_code, Limits) else Limits()
        scorer = functools.partial(_run_tests, open_sandbox(limits, allow_unconfined_code))
    return Task(name, list(examples), template, scorer)


def _text_metric(metric: Any) -> Callable[[Sequence[str], Answers], dict[str, Score]]:
    if isinstance(metric, str) and is_import_name(metric):
        metric = import_factory(metric)
    if callable(metric):
        name = re.sub(r"\W", "", getattr(metric, "__name__", "score"))
        return functools.partial(metrics.mean_of, name, metric)
    if not (isinstance(metric, str) and metric in _TEXT_METRICS):
        names = ", ".join(_TEXT_METRICS)
        raise InputError(f"metric is one of {names}, or package.module:function; not {metric!r}")
    return _TEXT_METRICS[metric]


def _sample(examples: Sequence[Example], count: int, seed: int) -> list[Example]:
    """Shuffles the examples, and takes one of each category in turn until it has `count`."""
    if count > len(examples):
        raise InputError(
            f"{count} examples are asked for (in a study, by `timed` or `scored`), and the task "
            f"has {len(examples)}"
        )
    order = np.random.default_rng(seed).permutation(len(examples))
    if examples[0].category is None:
        return [examples[index] for index in order[:count].tolist()]
    seen = collections.Counter[str | None]()

    def rank_in_category(example: Example) -> int:
        seen[example.category] += 1
        return seen[example.category]

    return sorted((examples[index] for index in order.tolist()), key=rank_in_category)[:count]


def _from_file(path: str, needs_reference: bool) -> list[Example]:
    examples, file = [], PromptFile(path, Settings(), has_answers=True)
    for request, reference, own, record in file.entries():
        if needs_reference and is_number(reference):  # A short answer is often written as one.
            reference = str(from_json(reference))
        if needs_reference and not isinstance(reference, str):
            raise InputError(f"{record.origin}: scoring needs the right answer as text in `target`")
        assert request.id is not None
        category = None if (named := record.fields.get("category")) is None else str(named)
        examples.append(Example(request.id, request.prompt, reference, category, settings=own))
    return examples


def _against_references(
    metric: Callable[[Sequence[str], Answers], dict[str, Score]],
    examples: Sequence[Example],
    answers: Answers,
) -> dict[str, Score]:
    return metric([example.reference or "" for example in examples], answers)


def _on_a_new_line(body: str) -> str:
    """With some tokenizers the prompt has had the newline, and the completion does not."""
    return "\n" + body.removeprefix("\n")


def _run_tests(sandbox: Sandbox, problems: Sequence[Example], answers: Answers) -> dict[str, Score]:
    """Runs each distinct completion with its problem's tests, and returns pass@k."""

    def program(problem: Example, body: str) -> str:
        test = f"\n{problem.details['test']}\ncheck({problem.details['entry_point']})\n"
        return f"{problem.source}{_on_a_new_line(body)}{test}"

    programs = [
        [program(problem, body) for body in samples]
        for problem, samples in zip(problems, answers, strict=True)
    ]
    distinct = list(dict.fromkeys(one for row in programs for one in row))
    with concurrent.futures.ThreadPoolExecutor(machine.usable_cores()) as pool:
        failures = dict(zip(distinct, pool.map(sandbox.failure_of, distinct), strict=True))
    return metrics.pass_rates([[failures[one] is None for one in row] for row in programs])
