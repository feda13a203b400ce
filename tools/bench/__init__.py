"""The benchmark against the alternatives."""

from limphome.tools.bench.run import run_bench

__all__ = ["run_bench"]
