"""Is it faster, and is it lossless?"""

from specjax.measure.benchmark import BenchReport, bench
from specjax.measure.exactness import CheckReport, check
from specjax.measure.ranks import acceptance_by_rank
from specjax.measure.tuning import TuneReport, tune

__all__ = [
    "BenchReport",
    "CheckReport",
    "TuneReport",
    "acceptance_by_rank",
    "bench",
    "check",
    "tune",
]
