"""What a pair would need and gain on hardware that is not here: compiled for it, or estimated."""

from specjax.planning.report import Plan, plan

__all__ = ["Plan", "plan"]
