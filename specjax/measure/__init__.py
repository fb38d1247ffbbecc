"""Is it faster, and is it lossless?"""

from specjax.measure.benchmark import BenchReport, bench
from specjax.measure.exactness import CheckReport, check

__all__ = ["BenchReport", "CheckReport", "bench", "check"]
