"""RoPE's settings in a config.json."""

import math
from typing import Any

from specjax.errors import InputError
from specjax.families.hf_config import HFConfig
from specjax.models import RopeScaling

_ORIGINAL = "original_max_position_embeddings"


def rope_section(raw: HFConfig) -> HFConfig:
    """Newer configs have `rope_parameters`; older ones have `rope_theta` and `rope_scaling`."""
    return HFConfig(raw.typed("rope_scaling", {}) or raw.typed("rope_parameters", {}))


def kind_of(rope: HFConfig) -> object:
    return rope.get("rope_type", rope.get("type", "default"))


def read_rope(raw: HFConfig, context_length: int) -> tuple[float, RopeScaling | None]:
    """Returns the base of the frequencies, and how they are scaled."""
    rope = rope_section(raw)
    if any(isinstance(value, dict) for value in rope.values()):
        raise InputError("rope_parameters for each layer type are not supported")
    for section in (raw, rope):
        section.require(partial_rotary_factor=1, rope_interleaved=False)
    theta, kind = rope.number("rope_theta", raw.number("rope_theta", 10_000.0)), kind_of(rope)
    if kind == "default":
        return theta, None
    if kind == "linear":
        return theta, RopeScaling("linear", rope.number("factor"))
    original = raw.size(_ORIGINAL, rope.size(_ORIGINAL, context_length))
    if kind == "llama3":
        factor, low, high = map(rope.number, ("factor", "low_freq_factor", "high_freq_factor"))
        return theta, RopeScaling("llama3", factor, low, high, original)
    if kind == "yarn":
        return theta, _yarn(rope, rope.number("factor", context_length / original), original)
    if kind == "longrope":
        return theta, _longrope(rope, rope.number("factor", context_length / original), original)
    raise InputError(
        f"the RoPE scaling {kind!r} is not supported, only llama3, linear, yarn and longrope"
    )


def written_rope(theta: float, scaling: RopeScaling | None) -> dict[str, Any]:
    """Inverts `read_rope`, in the older form, which every version of transformers reads."""
    if scaling is None:
        return {"rope_theta": theta}
    low, high, amplitude = scaling.low_turns, scaling.high_turns, scaling.amplitude
    own: dict[str, dict[str, Any]] = {
        "llama3": {"low_freq_factor": low, "high_freq_factor": high},
        "yarn": {"beta_slow": low, "beta_fast": high, "truncate": scaling.whole_bounds},
        "longrope": {
            "short_factor": list(scaling.divisors),
            "long_factor": list(scaling.long_divisors),
        },
    }
    rope = {"rope_type": scaling.kind, "factor": scaling.factor, **own.get(scaling.kind, {})}
    rope |= {} if scaling.kind == "linear" else {_ORIGINAL: scaling.original_context}
    rope |= {"attention_factor": amplitude} if scaling.kind in ("yarn", "longrope") else {}
    return {"rope_theta": theta, "rope_scaling": rope}


def _yarn(rope: HFConfig, factor: float, original: int) -> RopeScaling:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    usual = gain(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        usual = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    turns = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
    amplitude, whole_bounds = rope.number("attention_factor", usual), rope.typed("truncate", True)
    return RopeScaling("yarn", factor, *turns, original, amplitude, whole_bounds)


def _longrope(rope: HFConfig, factor: float, original: int) -> RopeScaling:
    def divisors(name: str) -> tuple[float, ...]:
        return tuple(HFConfig({name: one}).number(name) for one in rope.typed(name, list[float]()))

    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    return RopeScaling(
        "longrope",
        factor,
        original_context=original,
        amplitude=rope.number("attention_factor", usual),
        divisors=divisors("short_factor"),
        long_divisors=divisors("long_factor"),
    )
