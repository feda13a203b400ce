"""One function for each command: a call into the API, and its result on standard output."""

import contextlib
import logging
import signal
import sys
import tempfile
import threading
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from limphome import calibration, runtime
from limphome.calibration.auditing import refuse_inputs
from limphome.calibration.fit import COVERAGE
from limphome.calibration.report import report_text
from limphome.runtime import CheckError, InputError, Prediction
from limphome.runtime.files import json_file, next_numbered, write_whole
from limphome.tools import summaries
from limphome.tools.device.watchdog import Watchdog

log = logging.getLogger(__name__)


@contextlib.contextmanager
def _stop_on_signals() -> Iterator[threading.Event]:
    stop = threading.Event()
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signals.append(signal.SIGHUP)
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in signals}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def demo(args: Namespace) -> None:
    from limphome.tools.demo import run_demo

    run_demo(args.out, borealtc=args.borealtc, backend=args.backend)


def record(args: Namespace) -> None:
    with _stop_on_signals() as stop:
        summary = runtime.record(args.rig, args.out, duration_s=args.duration, group=args.group, stop=stop)
    log.info("Recorded %.1f s in %s.", summary.duration_s, args.out)


def inspect(args: Namespace) -> None:
    if args.drive is None:
        if args.fault or args.csv:
            raise InputError("--fault and --csv need a rig and a drive.")
        listed = runtime.offers(args.rig, dbcs=args.dbc)
        print(json_file(listed).decode().rstrip() if args.json else "\n".join(summaries.offers(listed)))
        return
    rig = runtime.load_bundle(args.rig).rig if args.rig.is_dir() else args.rig
    found = runtime.inspect(rig, args.drive, faults=args.fault, csv_folder=args.csv)
    print(json_file(found).decode().rstrip() if args.json else summaries.inspection(found))


def train(args: Namespace) -> None:
    from limphome import export

    rig, rates = runtime.load_rig(args.rig), _numbers("--drop-rate", args.drop_rate)
    if "" in rates:
        rates = dict.fromkeys(rig.sensor_names, rates.pop("")) | rates
    if args.drop_rates_from:
        rates = export.failure_rates(rig, args.drop_rates_from)
        log.info("Drop rates: %s.", ", ".join(f"{name} {rate:.2f}" for name, rate in rates.items()))
    recipe = export.Recipe(
        absence=args.absence,
        drop_rate=rates,
        subset_weights=_numbers("--subset-weight", args.subset_weight) or None,
        coverage=COVERAGE if args.coverage is None else args.coverage,
        without=args.without,
    )
    print(summaries.calibration(export.train(rig, args.drives, args.out, seed=args.seed, recipe=recipe)))


def _numbers(option: str, settings: list[str]) -> dict[str, float]:
    """Read NAME=NUMBER, where the name may be left out."""
    try:
        return {name.strip(): float(number) for name, _, number in (each.rpartition("=") for each in settings)}
    except ValueError as error:
        raise InputError(f"{option} takes a name, = and a number, such as imu=0.2: {error}.") from error


def calibrate(args: Namespace) -> None:
    if bool(args.drives) == args.undo:
        raise InputError("Give either drives to calibrate on, or --undo.")
    if args.undo:
        print(summaries.calibration(calibration.undo_calibration(args.bundle)))
    else:
        refit = calibration.calibrate(args.bundle, args.drives, coverage=args.coverage, backend=args.backend)
        print(summaries.refit(refit))
        log.info("The old values stay in the bundle, and `limphome calibrate --undo` returns to them.")


def export(args: Namespace) -> None:
    from limphome import export

    bundle = export.export(args.checkpoint, args.out, layout=args.layout, subsets=args.subset, precision=args.precision)
    print(summaries.paths(bundle))


def build(args: Namespace) -> None:
    print(*runtime.build_engines(args.bundle), sep="\n")


def run(args: Namespace) -> None:
    out, watchdog = args.out or next_numbered(args.under), Watchdog()

    def after_tick(prediction: Prediction) -> None:
        watchdog.feed()
        try:
            if args.jsonl:
                print(prediction.to_json(), flush=True)
        except BrokenPipeError:
            log.warning("The reader of standard output has left, so the run stops.")
            raise

    with _stop_on_signals() as stop:
        summary = runtime.run(
            args.bundle,
            out,
            rig=args.rig,
            duration_s=args.duration,
            backend=args.backend,
            group=args.group,
            on_prediction=after_tick,
            stop=stop,
        )
    log.info(
        "Ran for %.1f s: %d ticks, %d with an answer, %d skipped. The recording is in %s.",
        *(summary.duration_s, summary.ticks, summary.answered, summary.skipped, out),
    )


def play(args: Namespace) -> None:
    from limphome.tools.player import Player

    with (
        _stop_on_signals() as stop,
        Player(args.rig, args.drive, faults=args.fault) as player,
        tempfile.TemporaryDirectory(prefix="limphome-") as scratch,
    ):
        rig = args.rig_out or Path(scratch, "rig.toml")
        player.write_rig(rig)
        print(rig, flush=True)
        log.info("Waiting for a reader: give that rig to `limphome run --rig` or `limphome record`.")
        log.info("Played %.1f s.", player.play(duration_s=args.duration, stop=stop))


def replay(args: Namespace) -> None:
    if args.check and args.fault:
        raise InputError("--check compares with what was recorded, so it cannot be used with --fault.")
    if args.jsonl or not args.check:
        predictions = runtime.replay(args.bundle, args.drive, faults=args.fault, backend=args.backend)
        for line in map(Prediction.to_json, predictions) if args.jsonl else summaries.timeline(predictions):
            print(line)
    if args.check:
        check = runtime.check_replay(args.bundle, args.drive, backend=args.backend)
        check.require()
        print(summaries.replay_check(check), file=sys.stderr if args.jsonl else sys.stdout)


def label(args: Namespace) -> None:
    tags = {name.strip(): value.strip() for name, _, value in (tag.partition("=") for tag in args.tag)}
    if not all([*tags, *tags.values()]):
        raise InputError("--tag takes a name, = and a value, such as weather=wet.")
    if args.name is not None or args.clear:
        spans = runtime.label(args.drive, args.name, start=args.start, end=args.end, tags=tags, rig=args.rig)
    elif args.start or args.end or tags:
        raise InputError("Name the class that holds then, or give --clear.")
    else:
        spans = runtime.list_labels(args.drive, rig=args.rig)
    print(summaries.labels(spans))


def audit(args: Namespace) -> None:
    for out in (args.json, args.html):
        refuse_inputs(out, args.bundle, args.drives)
    limits = calibration.Limits(args.min_floor, args.max_harm, args.max_ece, args.min_uplift, args.gate)
    found = calibration.audit(
        args.bundle,
        args.drives,
        limits=limits,
        against=args.against,
        rig=args.rig,
        faults=args.fault,
        sweep_windows=args.sweep_windows,
        rows=args.rows,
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
    log.info("Copy that folder to the Jetson, and there run: sudo bash %s/install.sh", args.out.name)


def doctor(args: Namespace) -> None:
    from limphome.tools.device.doctor import doctor

    findings = doctor(args.target, disk=args.disk)
    for finding in findings:
        print(
            f"{finding.status:<5} {finding.topic}: {finding.detail}"
            + (f"\n      $ {finding.fix}" if finding.fix else "")
        )
    if failures := sum(finding.status == "fail" for finding in findings):
        raise CheckError(f"{failures} of {len(findings)} checks failed.")


def selftest(args: Namespace) -> None:
    from limphome.tools.device.selftest import selftest, selftest_text

    result = selftest(args.bundle, backend=args.backend, duration_s=args.duration)
    if result.paths:
        print(selftest_text(result))
    write_whole(args.out, json_file(result))
    log.info("The result is in %s.", args.out)
    if not result.passed:
        raise CheckError(f"The self-test failed. {result.problem}")
