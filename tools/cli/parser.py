"""The arguments of every command."""

import argparse
from pathlib import Path


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print(f"limphome {version('limphome')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="limphome",
        description=(
            "Keep a sensor-fusion model answering when sensors fail, and say how good the answer "
            "is."
        ),
        epilog="Exit status: 0 done, 1 a check failed, 2 bad input.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, job: str, *paths: str, out: str | None = None
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=job, description=f"{job[0].upper()}{job[1:]}.")
        for path in paths:
            many = path == "drives"
            sub.add_argument(
                path,
                type=Path,
                nargs="+" if many else None,
                metavar="DRIVE" if many else path.upper(),
            )
        if out:
            sub.add_argument(
                "--out", type=Path, required=True, metavar=out, help="where to write; must be new"
            )
        return sub

    def repeated(sub: argparse._ActionsContainer, option: str, form: str, job: str) -> None:
        sub.add_argument(
            option, action="append", default=[], metavar=form, help=f"{job}; may be repeated"
        )

    demo = command("demo", "the whole story, with no hardware")
    demo.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder (default: limphome-demo)"
    )
    demo.add_argument(
        "--borealtc", type=Path, metavar="DIR", help="use this data set, not simulated drives"
    )

    record = command("record", "log a rig's links, with no model", "rig")

    inspect = command(
        "inspect", "show a drive's rates, gaps, rejects and outages, or what a file offers"
    )
    inspect.add_argument(
        "rig",
        type=Path,
        metavar="RIG",
        help="or a bundle; or, alone, a DBC, log, bag or rig to list",
    )
    inspect.add_argument("drive", type=Path, nargs="?", metavar="DRIVE")
    repeated(inspect, "--dbc", "FILE", "name the frames of a CAN log that is listed")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    inspect.add_argument(
        "--csv", type=Path, metavar="DIR", help="write the decoded rows as DIR/SENSOR.csv"
    )

    train = command(
        "train", "train and calibrate the reference model", "rig", "drives", out="CHECKPOINT"
    )
    train.add_argument("--seed", type=int, default=0, metavar="N")
    train.add_argument(
        "--absence",
        choices=["embeddings", "attention"],
        default="embeddings",
        help="how it is shown",
    )
    subsets = train.add_mutually_exclusive_group()
    repeated(
        subsets, "--drop-rate", "[SENSOR=]RATE", "how often a sensor is withheld (default: 0.25)"
    )
    repeated(
        subsets,
        "--subset-weight",
        "SENSOR+SENSOR=W",
        "train on these subsets only, in these shares",
    )
    repeated(
        subsets, "--drop-rates-from", "DRIVE", "withhold each sensor as often as it failed here"
    )
    repeated(
        train,
        "--without",
        "PART",
        "leave out distillation, noise, votes, shapes, smoothing or baselines",
    )

    calibrate = command("calibrate", "refit a bundle's confidence on new labelled drives", "bundle")
    calibrate.add_argument("drives", type=Path, nargs="*", metavar="DRIVE")
    calibrate.add_argument(
        "--undo", action="store_true", help="go back to the calibration before this one"
    )

    export = command(
        "export", "turn a checkpoint or an ONNX file into a verified bundle", "model", out="BUNDLE"
    )
    export.add_argument(
        "--layout", choices=["per-subset", "masked"], help="default: per-subset, if it stays small"
    )
    export.add_argument("--precision", choices=["fp32", "fp16", "int8"], default="fp32")
    repeated(
        export,
        "--subset",
        "SENSOR+SENSOR",
        "give this subset its own engine, and the rest the masked one",
    )

    onnx = export.add_argument_group("for an ONNX file")
    onnx.add_argument("--rig", type=Path, help="its sensors and targets")
    onnx.add_argument(
        "--calibrate-on",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="DRIVE",
        help="drives that it was not trained on",
    )
    repeated(onnx, "--input", "NAME=SENSOR", "the sensor of an input with another name")
    repeated(onnx, "--output", "NAME=TARGET", "the target of an output with another name")
    onnx.add_argument(
        "--absent", choices=["zeros"], help="for a model that was trained with sensors zeroed"
    )
    repeated(onnx, "--trained-on", "GROUP", "a group that it has seen, for audits to warn of")
    for group, default in ((train, "0.9"), (onnx, "0.9"), (calibrate, "as it is")):
        group.add_argument(
            "--coverage",
            type=float,
            metavar="SHARE",
            help=f"of the label sets and intervals (default: {default})",
        )

    command("build", "build this machine's TensorRT engines", "bundle")

    run = command("run", "answer at every tick from the live links, and record", "bundle")
    for sub in (record, run):
        where = sub.add_mutually_exclusive_group(required=True)
        where.add_argument("--out", type=Path, metavar="DRIVE", help="where to write; must be new")
        where.add_argument(
            "--under", type=Path, metavar="DIR", help="write the next numbered drive in this folder"
        )
        sub.add_argument(
            "--min-free", type=float, metavar="MB", help="disk space to leave free (default: 256)"
        )
        sub.add_argument(
            "--delete-old",
            action="store_true",
            help="with --under: make room by deleting old drives",
        )

    status = command("status", "show how the runs on this machine stand")
    status.add_argument(
        "drive",
        type=Path,
        nargs="?",
        metavar="DIR",
        help="only the run that records in or under it",
    )
    status.add_argument("--json", action="store_true", help="print JSON")
    status.add_argument("--watch", action="store_true", help="keep it up to date")

    command("dbc", "print the DBC of the CAN message that carries a rig's predictions", "rig")

    candump = command("candump", "print a recording's CAN frames as a candump log", "drive")
    candump.add_argument("--link", metavar="NAME", help="only this bus")

    play = command("play", "send a drive over pseudo-terminals, for bench tests", "rig", "drive")
    play.add_argument(
        "--rig-out", type=Path, metavar="FILE", help="where to write the rig with the new ports"
    )

    replay = command("replay", "the runtime on log time", "bundle", "drives")
    replay.add_argument(
        "--check", action="store_true", help="compare every tick with what was recorded"
    )

    label = command(
        "label", "say what was true, now or afterwards; with no class, list the labels", "drive"
    )
    what = label.add_mutually_exclusive_group()
    what.add_argument("name", nargs="?", metavar="CLASS")
    what.add_argument("--clear", action="store_true", help="leave the time unlabelled")
    label.add_argument(
        "--from", dest="start", metavar="TIME", help="in seconds, or as a date (default: now)"
    )
    label.add_argument("--to", dest="end", metavar="TIME", help="default: until the next label")
    repeated(label, "--tag", "NAME=VALUE", "a regime, such as weather=wet")
    label.add_argument("--rig", type=Path, help="for its classes (default: the recording's)")

    audit = command(
        "audit",
        "say what failed, what it cost, and whether fusion earned its keep",
        "bundle",
        "drives",
    )
    audit.add_argument("--html", type=Path, metavar="FILE", help="write a self-contained page")
    audit.add_argument("--json", type=Path, metavar="FILE", help="write the figures as JSON")
    audit.add_argument(
        "--rows", type=Path, metavar="FILE", help="write a row for each tick, as .csv or .parquet"
    )
    audit.add_argument("--against", type=Path, metavar="BUNDLE", help="compare with another model")
    audit.add_argument(
        "--rig", type=Path, help="a rig with other regimes, reference or timeouts than the bundle's"
    )
    audit.add_argument(
        "--sweep-windows", type=int, default=1000, metavar="N", help="for the curves; 0 for none"
    )
    gate = audit.add_argument_group(
        "limits", "A limit that is given and not met makes the exit status 1."
    )
    gate.add_argument(
        "--min-floor", type=float, metavar="SHARE", help="accuracy of the worst sensor alone"
    )
    gate.add_argument(
        "--max-harm",
        type=float,
        metavar="SHARE",
        help="accuracy, or RMSE as a share of the deviation, lost by having a sensor",
    )
    repeated(gate, "--max-error", "[TARGET=]RMSE", "a number's error with the worst sensor alone")
    gate.add_argument(
        "--min-coverage", type=float, metavar="SHARE", help="of a number's worst subset"
    )
    gate.add_argument("--max-ece", type=float, metavar="SHARE", help="ECE of the worst subset")
    gate.add_argument(
        "--min-uplift",
        type=float,
        metavar="SHARE",
        help="the same, gained on the best single sensor",
    )
    gate.add_argument("--gate", action="store_true", help="also hold the others to their defaults")

    pack = command(
        "pack", "make a kit that installs a bundle on a Jetson with no network", "bundle", out="KIT"
    )
    pack.add_argument("--jetpack", type=int, choices=[6, 7], required=True)

    doctor = command("doctor", "check this machine and a rig's links, and say how to mend them")
    doctor.add_argument("target", type=Path, nargs="?", metavar="RIG|BUNDLE")
    doctor.add_argument(
        "--disk", type=Path, default=Path(), metavar="DIR", help="where drives will be recorded"
    )

    selftest = command("selftest", "build, verify and time every path on this machine", "bundle")
    selftest.add_argument(
        "--out",
        type=Path,
        default=Path("selftest.json"),
        metavar="FILE",
        help="default: %(default)s",
    )
    selftest.add_argument(
        "--duration", type=float, default=60, metavar="S", help="default: %(default)s"
    )

    bench = command("bench", "time Limphome against the glue that it replaces")
    bench.add_argument(
        "--data", type=Path, metavar="DIR", help="with borealtc and wire/comma2k19_rav4 in it"
    )
    bench.add_argument(
        "--minutes",
        type=float,
        default=60,
        metavar="N",
        help="of each drive (default: %(default)s)",
    )
    repeated(bench, "--only", "NAME", "rav4, borealtc, simulated or others")

    for sub in (replay, audit):
        many = sub.add_argument_group("many drives")
        where = many.add_mutually_exclusive_group()
        where.add_argument(
            "--workers", type=int, metavar="N", help="processes (default: one a core, if that pays)"
        )
        where.add_argument("--scheduler", metavar="ADDRESS", help="use this Dask cluster")
        many.add_argument(
            "--no-cache", action="store_true", help="neither use nor keep each drive's results"
        )
    for sub in (run, pack):
        sub.add_argument(
            "--rig",
            type=Path,
            help="a rig with other ports, bit rates or timeouts than the bundle's",
        )
    for sub in (record, run, play):
        sub.add_argument("--duration", type=float, metavar="S", help="stop after this many seconds")
    for sub in (record, run):
        sub.add_argument(
            "--group", metavar="NAME", help="the drive's group (default: this device and day)"
        )
    for sub in (inspect, play, replay, audit):
        repeated(sub, "--fault", "F", "such as imu:drop@10-15 or imu:noise=0.5")
    for sub in (run, replay):
        sub.add_argument(
            "--jsonl", action="store_true", help="print each prediction as a line of JSON"
        )
    for sub in (demo, calibrate, run, replay, audit, selftest):
        sub.add_argument("--backend", choices=["auto", "tensorrt", "onnxruntime"], default="auto")
    return parser
