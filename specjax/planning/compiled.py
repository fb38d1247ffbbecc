"""What the compiler made of a program: its memory, and the operations in a round."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.stages import Compiled

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?\S+ = (.*?) ([a-z][a-z\-]*)\((.*)$", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Operation:
    opcode: str
    shapes: list[tuple[int, ...]]  # Of its results, on one device.
    times: int  # In one round; for one under a condition, if that holds.
    fused: bool  # Part of a fusion, so its result need not reach memory.
    text: str

    @property
    def size(self) -> int:
        return max(map(math.prod, self.shapes), default=0)


def memory_beside_weights(*programs: Compiled) -> int:
    """The most bytes that one of them takes on a device; a state is reused for the result.

    Arguments are left out: a program drops the weights that it does not read, which stay in memory.
    """
    analyses: list[Any] = [program.memory_analysis() for program in programs]
    return max(
        used.output_size_in_bytes + used.temp_size_in_bytes + used.generated_code_size_in_bytes
        for used in analyses
    )


def is_out_of_memory(error: jax.errors.JaxRuntimeError) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def round_operations(run: Compiled) -> list[Operation]:
    """Everything in the loop over rounds, with the loops inside it multiplied out."""
    found = _COMPUTATION.findall(run.as_text() or "")
    bodies = {name: body for _, name, body in found}
    entry = next(body for is_entry, _, body in found if is_entry)

    def called(text: str, key: str) -> list[str]:
        lists = re.findall(rf"\b(?:{key})=(\{{[^}}]*\}}|[%\w.\-]+)", text)
        return [bodies[name] for one in lists for name in re.findall(r"[\w.\-]+", one)]

    def trips(loop: str) -> int:
        """Our inner loops count up from zero to a constant, and some may end sooner."""
        if known := re.search(r'known_trip_count":\{"n":"(\d+)', loop):
            return int(known[1])
        (condition,) = called(loop, "condition")
        text = "".join([condition, *called(condition, "calls")])
        return max([1, *map(int, re.findall(r"s32\[\]\S* constant\((\d+)\)", text))])

    def walk(body: str, times: int, fused: bool) -> Iterator[Operation]:
        for result, opcode, rest in _INSTRUCTION.findall(body):
            dimensions = re.findall(r"\w\[([\d,]*)\]", result)
            shapes = [tuple(int(n) for n in one.split(",") if n) for one in dimensions]
            yield Operation(opcode, shapes, times, fused, rest)
            repeats = trips(rest) if opcode == "while" else 1
            keys = "body|calls|to_apply|branch_computations|true_computation|false_computation"
            for inner in called(rest, keys):
                yield from walk(inner, times * repeats, fused or opcode == "fusion")

    loops = [rest for _, opcode, rest in _INSTRUCTION.findall(entry) if opcode == "while"]
    rounds = max(loops, key=lambda loop: len(called(loop, "body")[0]))
    return [one for body in called(rounds, "body|condition") for one in walk(body, 1, False)]


def count_collectives(operations: list[Operation]) -> dict[str, int]:
    counts: collections.Counter[str] = collections.Counter()
    for operation in operations:
        if (kind := operation.opcode.removesuffix("-start")) in COLLECTIVES:
            counts[kind] += operation.times
    return dict(counts)
