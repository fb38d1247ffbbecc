"""The share of the memory bandwidth at which plain decoding reads a decoder-only model's weights.

    python scripts/bench_bandwidth.py --target HuggingFaceTB/SmolLM2-1.7B-Instruct

The bandwidth is measured before and after every prompt, since it varies on a shared machine.
"""

import statistics

import typer

import specjax
from specjax import machine
from specjax.checkpoints.fill import weight_bytes
from specjax.cli.terminal import print_json
from specjax.engine.samples import INSTRUCTIONS
from specjax.kernels import describe_kernel
from specjax.measure import timing
from specjax.measure.bandwidth import BandwidthMeter
from specjax.models import Transformer


def main(target: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct", max_new_tokens: int = 32) -> None:
    engine = specjax.load(target, kernel="native", batch_size=1)
    loading_peak = machine.peak_memory()
    model = engine.target
    if not isinstance(model, Transformer) or model.is_encoder_decoder:
        raise typer.BadParameter("the target must be decoder-only")
    step_bytes = weight_bytes((model.blocks, model.head))
    settings = specjax.Settings(max_new_tokens=max_new_tokens, chat=True)
    rows = engine.encode([specjax.Request(p, settings) for p in INSTRUCTIONS])
    engine.warm_up(rows)

    meter = BandwidthMeter()
    bandwidths = [meter.measure()]
    timings = timing.time_in_turns(
        [engine], engine.batches(rows), lambda: bandwidths.append(meter.measure())
    )[0]
    ms_per_token = timing.summarise(timings).ms_per_token
    read_rate, bandwidth = step_bytes / ms_per_token * 1e3, statistics.median(bandwidths)
    print_json(
        {
            "ms_per_token": ms_per_token,
            "weights_gb_per_s": read_rate / 1e9,
            "bandwidth_gb_per_s": bandwidth / 1e9,
            "bandwidth_range": [min(bandwidths) / 1e9, max(bandwidths) / 1e9],
            "share": read_rate / bandwidth,
            "weights_gb": weight_bytes(model) / 1e9,
            "loading_peak_gb": loading_peak / 1e9,
            "kernel": describe_kernel(model),
            "hardware": machine.describe_hardware(),
        }
    )


if __name__ == "__main__":
    typer.run(main)
