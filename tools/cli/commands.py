"""One function for each command: a call into the API, and its result on standard output."""

import json
import logging
import os
import sys
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from limphome import runtime
from limphome.runtime import CheckError, Fleet, InputError, Prediction, Rig, Storage
from limphome.runtime.common.files import (
    is_json_with,
    json_file,
    printable,
    require_replaceable,
    write_whole,
)
from limphome.runtime.recording.storage import MIN_FREE_MB
from limphome.tools.cli import summaries
from limphome.tools.cli.live_view import STALE_S, lines_of, live_view
from limphome.tools.device.watchdog import Watchdog

log = logging.getLogger(__name__)

WATCH_EVERY_S = 0.5
# By these, an earlier output is known, and may be replaced.
AUDIT_KEYS = ("version", "bundle", "subsets", "outages")
SELFTEST_KEYS = ("version", "versions", "tolerance", "passed")


def demo(args: Namespace) -> None:
    from limphome.tools.demo.story import run_demo

    run_demo(args.out, borealtc=args.borealtc, backend=args.backend)


def _storage(args: Namespace) -> Storage:
    floor_mb = MIN_FREE_MB if args.min_free is None else args.min_free
    return Storage(args.out or args.under, args.out is None, args.delete_old, floor_mb)


def record(args: Namespace) -> None:
    args.signals.stop_gently()
    with live_view() as show:
        summary = runtime.record(
            args.rig,
            _storage(args),
            duration_s=args.duration,
            group=args.group,
            on_status=(lambda status: show(lines_of(status))) if show else None,
            stop=args.signals.stop,
        )
    log.info("Recorded %.1f s in %s.", summary.duration_s, summary.folder)


def inspect(args: Namespace) -> None:
    if args.drive is None:
        if args.fault or args.csv:
            raise InputError("--fault and --csv need a rig and a drive.")
        listed = runtime.offers(args.rig, dbcs=args.dbc)
        print(
            json_file(listed).decode().rstrip()
            if args.json
            else "\n".join(summaries.offers(listed))
        )
        return
    found = runtime.inspect(_rig_in(args.rig), args.drive, faults=args.fault, csv_folder=args.csv)
    print(json_file(found).decode().rstrip() if args.json else summaries.inspection(found))


def train(args: Namespace) -> None:
    from limphome import export
    from limphome.calibration.fit import COVERAGE

    rig = runtime.load_rig(args.rig)
    rates = _numbers("--drop-rate", "imu=0.2", args.drop_rate)
    if "" in rates:
        rates = dict.fromkeys(rig.sensor_names, rates.pop("")) | rates
    if args.drop_rates_from:
        rates = export.failure_rates(rig, args.drop_rates_from)
        log.info("Drop rates: %s.", ", ".join(f"{name} {rate:.2f}" for name, rate in rates.items()))
    recipe = export.Recipe(
        absence=args.absence,
        drop_rate=rates,
        subset_weights=_numbers("--subset-weight", "imu+current=3", args.subset_weight) or None,
        coverage=COVERAGE if args.coverage is None else args.coverage,
        without=args.without,
    )
    print(
        summaries.calibration(
            export.train(rig, args.drives, args.out, seed=args.seed, recipe=recipe)
        )
    )


def _numbers(option: str, example: str, settings: list[str]) -> dict[str, float]:
    """Read NAME=NUMBER, where the name may be left out."""
    try:
        return {
            name.strip(): float(number)
            for name, _, number in (setting.rpartition("=") for setting in settings)
        }
    except ValueError as error:
        raise InputError(
            f"{option} takes a name, = and a number, such as {example}: {error}."
        ) from error


def calibrate(args: Namespace) -> None:
    from limphome import calibration

    if bool(args.drives) == args.undo:
        raise InputError("Give either drives to calibrate on, or --undo.")
    if args.undo:
        print(summaries.calibration(calibration.undo_calibration(args.bundle)))
    else:
        refit = calibration.calibrate(
            args.bundle, args.drives, coverage=args.coverage, backend=args.backend
        )
        print(summaries.refit(refit))
        log.info(
            "The old values stay in the bundle, and `limphome calibrate --undo` returns to them."
        )


def export(args: Namespace) -> None:
    from limphome import export
    from limphome.calibration.fit import COVERAGE

    options = {"layout": args.layout, "subsets": args.subset, "precision": args.precision}
    onnx_options = (args.rig, args.calibrate_on, args.input, args.output, args.absent)
    if _is_onnx(args.model):
        if not (args.rig and args.calibrate_on):
            raise InputError(
                "An ONNX file needs --rig, and --calibrate-on with drives that it never saw."
            )
        bundle = export.export_onnx(
            args.model,
            args.rig,
            args.calibrate_on,
            args.out,
            inputs=_pairs("--input", "input.1=camera", args.input),
            outputs=_pairs("--output", "output0=boxes", args.output),
            absent=args.absent,
            training_groups=args.trained_on,
            coverage=COVERAGE if args.coverage is None else args.coverage,
            **options,
        )
        if any(target.has_truth for target in bundle.rig.targets):
            print(summaries.calibration(bundle.calibration))
    elif any(onnx_options) or args.trained_on or args.coverage is not None:
        raise InputError(
            f"{args.model} is taken for a checkpoint, which has its own rig and calibration. The "
            "options for ONNX files need a name that ends in .onnx."
        )
    else:
        bundle = export.export(args.model, args.out, **options)
    print(summaries.paths(bundle))


def _is_onnx(model: Path) -> bool:
    return model.suffix.lower() == ".onnx"


def extra_for(args: Namespace) -> str:
    """Return the extra that holds all that a command may need."""
    if args.command == "export" and _is_onnx(args.model):
        return "onnx"
    return "bench" if args.command == "bench" else "train"


def _pairs(option: str, example: str, settings: list[str]) -> dict[str, str]:
    """Read NAME=VALUE, where the name may itself hold a =."""
    parts = [setting.rpartition("=") for setting in settings]
    pairs = {name.strip(): value.strip() for name, _, value in parts}
    if not all([*pairs, *pairs.values()]):
        raise InputError(f"{option} takes a name, = and a value, such as {example}.")
    return pairs


def build(args: Namespace) -> None:
    print(*runtime.build_engines(args.bundle), sep="\n")


def run(args: Namespace) -> None:
    reader_left = threading.Event()

    def print_line(prediction: Prediction) -> None:
        """Past Python's buffer, whose lock a reader that never comes back would hold at exit."""
        line = f"{prediction.to_json()}\n".encode()
        try:
            while line and not reader_left.is_set():
                line = line[os.write(sys.stdout.fileno(), line) :]
        except BrokenPipeError:
            reader_left.set()
            log.warning("The reader of standard output has left. The run goes on.")

    with live_view(wanted=not (args.jsonl and sys.stdout.isatty())) as show:
        summary = runtime.run(
            args.bundle,
            _storage(args),
            rig=args.rig,
            duration_s=args.duration,
            backend=args.backend,
            group=args.group,
            on_prediction=print_line if args.jsonl else None,
            on_status=(lambda status: show(lines_of(status))) if show else None,
            on_ready=args.signals.stop_gently,
            heartbeat=Watchdog().feed,
            stop=args.signals.stop,
        )
    log.info("%s", summaries.run(summary))


def status(args: Namespace) -> None:
    with live_view(wanted=args.watch and not args.json) as show:
        while True:
            found = runtime.status(args.drive)
            lines = [line for running in found for line in (("", ""), *lines_of(running))][1:]
            if show:
                show(lines or [("", "Nothing is running.")])
            elif args.json or lines:
                print(
                    msgspec.json.encode(found).decode()
                    if args.json
                    else "\n".join(text for _, text in lines)
                )
            if not args.watch:
                break
            sys.stdout.flush()
            time.sleep(WATCH_EVERY_S)
    if not found or any(running.age_s > STALE_S for running in found):
        raise CheckError("A run is stuck." if found else "Nothing is running.")


def dbc(args: Namespace) -> None:
    print(runtime.output_dbc(_rig_in(args.rig)), end="")


def candump(args: Namespace) -> None:
    sys.stdout.writelines(runtime.candump(args.drive, link=args.link))


def _rig_in(path: Path) -> Rig:
    return runtime.load_bundle(path).rig if path.is_dir() else runtime.load_rig(path)


def play(args: Namespace) -> None:
    from limphome.tools.player.player import Player

    with (
        Player(args.rig, args.drive, faults=args.fault) as player,
        tempfile.TemporaryDirectory(prefix="limphome-") as scratch,
    ):
        rig = args.rig_out or Path(scratch, "rig.toml")
        player.write_rig(rig)
        args.signals.stop_gently()
        print(rig, flush=True)
        log.info(
            "Waiting for a reader: give that rig to `limphome run --rig` or `limphome record`."
        )
        log.info("Played %.1f s.", player.play(duration_s=args.duration, stop=args.signals.stop))


def replay(args: Namespace) -> None:
    if args.check and args.fault:
        raise InputError(
            "--check compares with what was recorded, so it cannot be used with --fault."
        )
    if len(args.drives) > 1 or args.scheduler:
        _replay_many(args)
        return
    if args.jsonl or not args.check:
        _print_replay(
            runtime.replay(args.bundle, args.drives[0], faults=args.fault, backend=args.backend),
            args,
        )
    if args.check:
        check = runtime.check_replay(args.bundle, args.drives[0], backend=args.backend)
        check.require()
        print(summaries.replay_check(check), file=sys.stderr if args.jsonl else sys.stdout)


def _print_replay(
    predictions: Iterator[Prediction], args: Namespace, drive: Path | None = None
) -> None:
    if not args.jsonl:
        sys.stdout.writelines(
            f"{line}\n"
            for line in (*([f"{drive}:"] if drive else []), *summaries.timeline(predictions))
        )
        return
    start = b'{"drive":%s,' % json.dumps(printable(drive)).encode() if drive else b"{"
    sys.stdout.flush()
    sys.stdout.buffer.writelines(
        start + msgspec.json.encode(prediction)[1:] + b"\n" for prediction in predictions
    )


def _fleet(args: Namespace) -> Fleet:
    return Fleet(args.workers, args.scheduler, not args.no_cache)


def _replay_many(args: Namespace) -> None:
    predict = args.jsonl or not args.check
    unread = 0
    differing = 0
    count = 0
    options = {
        "faults": args.fault,
        "predict": predict,
        "check": args.check,
        "backend": args.backend,
    }
    for replayed in runtime.replay_drives(args.bundle, args.drives, fleet=_fleet(args), **options):
        count += 1
        if replayed.error:
            unread += 1
            log.error("Left out: %s", replayed.error)
        elif predict:
            _print_replay(replayed.predictions(), args, replayed.drive)
        if replayed.check:
            differing += not replayed.check.passed
            verdict = (
                summaries.replay_check(replayed.check)
                if replayed.check.passed
                else replayed.check.problem
            )
            print(f"{replayed.drive}: {verdict}", file=sys.stderr if args.jsonl else sys.stdout)
    if unread == count:
        raise InputError("None of the drives can be read.")
    if differing or (unread and args.check):
        raise CheckError(
            f"Of {count} drives, {differing} differ from their recordings and {unread} cannot be "
            "checked."
        )


def bench(args: Namespace) -> None:
    from limphome.tools.bench.run import run_bench

    for line in run_bench(args.data, minutes=args.minutes, only=args.only):
        print(line, flush=True)


def label(args: Namespace) -> None:
    tags = {
        name.strip(): value.strip() for name, _, value in (tag.partition("=") for tag in args.tag)
    }
    if not all([*tags, *tags.values()]):
        raise InputError("--tag takes a name, = and a value, such as weather=wet.")
    if args.name is not None or args.clear:
        spans = runtime.label(
            args.drive, args.name, start=args.start, end=args.end, tags=tags, rig=args.rig
        )
    elif args.start or args.end or tags:
        raise InputError("Name the class that holds then, or give --clear.")
    else:
        spans = runtime.list_labels(args.drive, rig=args.rig)
    print(summaries.labels(spans))


def audit(args: Namespace) -> None:
    from limphome import calibration
    from limphome.calibration.auditing.report.render import is_report_html, report_text

    outputs = [
        path.resolve()
        for path in (args.json, args.html, args.rows)
        if path and not path.is_char_device()
    ]
    if len(set(outputs)) < len(outputs):
        raise InputError("--html, --json and --rows each need a file of their own.")
    if args.json:
        require_replaceable(args.json, "an audit's JSON", partial(is_json_with, AUDIT_KEYS))
    if args.html:
        require_replaceable(args.html, "an audit's page", is_report_html)
    max_errors = _numbers("--max-error", "speed=0.2", args.max_error)
    if "" in max_errors and len(max_errors) > 1:
        raise InputError("Give --max-error once with no name, or each time with a target's name.")
    limits = calibration.Limits(
        args.min_floor,
        args.max_harm,
        args.max_ece,
        args.min_uplift,
        args.gate,
        max_error=max_errors.get("", max_errors or None),
        min_coverage=args.min_coverage,
    )
    found = calibration.audit(
        args.bundle,
        args.drives,
        limits=limits,
        against=args.against,
        rig=args.rig,
        faults=args.fault,
        sweep_windows=args.sweep_windows,
        rows=args.rows,
        fleet=_fleet(args),
        backend=args.backend,
    )
    if args.json:
        write_whole(args.json, json_file(found))
    if args.html:
        write_whole(args.html, calibration.report_html(found).encode())
    print(report_text(found))
    found.require()


def pack(args: Namespace) -> None:
    from limphome.tools.device.pack import pack

    print(pack(args.bundle, args.out, jetpack=args.jetpack, rig=args.rig))
    log.info(
        "Copy that folder to the Jetson, and there run: sudo bash %s/install.sh", args.out.name
    )


def doctor(args: Namespace) -> None:
    from limphome.tools.device.doctor import doctor

    findings = doctor(args.target, disk=args.disk)
    for finding in findings:
        print(
            f"{finding.status:<5} {finding.topic}: {finding.detail}"
            + (f"\n      $ {finding.fix}" if finding.fix else "")
        )
    failures = sum(finding.status == "fail" for finding in findings)
    if failures:
        raise CheckError(f"{failures} of {len(findings)} checks failed.")


def selftest(args: Namespace) -> None:
    from limphome.tools.device.selftest import selftest, selftest_text

    require_replaceable(args.out, "a self-test's result", partial(is_json_with, SELFTEST_KEYS))
    result = selftest(args.bundle, backend=args.backend, duration_s=args.duration)
    if result.paths:
        print(selftest_text(result))
    write_whole(args.out, json_file(result))
    log.info("The result is in %s.", args.out)
    if not result.passed:
        raise CheckError(f"The self-test failed. {result.problem}")
