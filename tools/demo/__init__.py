"""The demo, which needs no hardware."""

from limphome.tools.demo.story import run_demo

__all__ = ["run_demo"]
