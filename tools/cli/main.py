"""The `limphome` command: its arguments, its messages and its exit status."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence

from limphome.tools.cli.parser import build_parser
from limphome.tools.cli.signals import Interrupted, Signals

DONE = 0
CHECK_FAILED = 1
BAD_INPUT = 2

log = logging.getLogger("limphome")


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Print a path as it is, UTF-8 or not.
        sys.stdout.reconfigure(errors="surrogateescape")
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    args.signals = Signals()
    try:
        with args.signals.handled():
            return _dispatch(args)
    except Interrupted as interruption:
        return interruption.exit_status
    except BrokenPipeError:
        # The reader has all that it wants. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # One that was cut short has not passed.
        return CHECK_FAILED if getattr(args, "check", False) else DONE
    finally:
        log.removeHandler(handler)


def _dispatch(args: argparse.Namespace) -> int:
    from limphome.runtime import CheckError, LimphomeError
    from limphome.runtime.common.extras import needing_extra
    from limphome.runtime.errors import problem_of
    from limphome.tools.cli import commands

    try:
        with needing_extra(f"`{args.command}`", commands.extra_for(args)):
            getattr(commands, args.command)(args)
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except (LimphomeError, OSError) as error:
        log.error("limphome: %s", problem_of(error))
        return CHECK_FAILED if isinstance(error, CheckError) else BAD_INPUT
    return DONE
