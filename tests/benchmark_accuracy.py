"""The reference model on BorealTC's five folds, through `limphome train`, `export` and `audit`:
`make bench-accuracy`. It then reports benchmark_genesis.py's number.

Each fold is audited by a model trained on the other four. The audits are pooled, and the intervals
come from a bootstrap over runs. What is already in the work folder is not made again, so empty it
after a change to the code.
"""

import argparse
import csv
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import benchmark_genesis
import numpy as np

from limphome.runtime import load_bundle
from limphome.runtime.inference.backends.selection import open_backend
from limphome.tools.demo.borealtc import CLASSES, copy_runs, find_runs
from support.commands import limphome
from support.data import DATA
from support.shapes import write_shapes

SEEDS = (0, 1, 2)
# Each subset's better result of a forest and of MiniRocket, trained for that subset alone on the
# same folds.
SPECIALISTS = {
    "imu+current+odometry": 85.6,
    "imu+current": 87.6,
    "imu+odometry": 80.8,
    "current+odometry": 76.5,
    "imu": 82.3,
    "current": 79.2,
    "odometry": 41.1,
}
FULL = next(iter(SPECIALISTS))
VARIANTS = {
    "no dropout and no votes": ["--drop-rate=0", "--without=votes"],
    "no votes": ["--without=votes"],
    "no dropout": ["--drop-rate=0"],
    "no noise": ["--without=noise"],
    "no distillation": ["--without=distillation"],
    "no smoothing": ["--without=smoothing"],
    "no shapes": ["--without=shapes"],
    "attention": ["--absence=attention"],
}
NOISE = "--fault=imu:noise=1sd"


def build(folder, rig, training, options, layout=()):
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "checkpoint").exists():
        start = time.monotonic()
        limphome("train", rig, *training, "--out", folder / "checkpoint", *options)
        (folder / "seconds").write_text(f"{time.monotonic() - start:.1f}")
    if not (folder / "bundle").exists():
        limphome("export", folder / "checkpoint", "--out", folder / "bundle", *layout)


def audit(folder, drives, name, *options):
    if not (folder / name).exists():
        limphome(
            "audit",
            folder / "bundle",
            *drives,
            "--sweep-windows=0",
            "--json",
            folder / name,
            *options,
        )
    return json.loads((folder / name).read_text())


class Pooled:
    def __init__(self, audits, leaked=True):
        self.audits = audits
        self.runs = [
            drive for each in audits for drive in each["drives"] if leaked or not drive["seen_as"]
        ]
        drawn = np.random.default_rng(0).multinomial(
            len(self.runs), np.full(len(self.runs), 1 / len(self.runs)), 4000
        )
        self.weights = np.vstack([np.ones(len(self.runs)), drawn])

    def draws(self, subset, figure="accuracy", kind="subsets"):
        """Return the pooled figure in percent, and then its value in each draw of runs."""
        windows, values = np.array(
            [[run[kind][subset][key] for key in ("windows", figure)] for run in self.runs]
        ).T
        return 100 * (self.weights @ (windows * values)) / (self.weights @ windows)

    def ece(self, subset):
        gaps, total = np.zeros(15), 0
        for each in self.audits:
            (found,) = [row for row in each["subsets"] if "+".join(row["sensors"]) == subset]
            total += found["windows"]
            for row in found["reliability"]:
                gaps[min(14, int(15 * row["confidence"]))] += row["windows"] * (
                    row["confidence"] - row["accuracy"]
                )
        return np.abs(gaps).sum() / total

    def mean(self):
        return np.mean([self.draws(subset) for subset in SPECIALISTS], axis=0)

    def mean_ece(self):
        return np.mean([self.ece(subset) for subset in SPECIALISTS])

    def least_gain(self, subset):
        """Against whichever of its own subsets comes nearest to beating it."""
        smaller = [
            specialist
            for specialist in SPECIALISTS
            if set(specialist.split("+")) < set(subset.split("+"))
        ]
        gains = [self.draws(subset) - self.draws(each) for each in smaller]
        return min(gains, key=lambda gain: interval(gain)[1], default=None)


def interval(draws):
    return np.quantile(draws[1:], (0.025, 0.975))


def spelt(draws, form=".1f"):
    return (
        "-"
        if draws is None
        else "{:{f}} ({:{f}} to {:{f}})".format(draws[0], *interval(draws), f=form)
    )


def table(header, rows):
    print(
        "\n"
        + "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))
    )


def spread(values, form=".1f"):
    return f"{min(values):{form}} to {max(values):{form}}"


def window_us(folder):
    bundle, times = load_bundle(folder), []
    with open_backend(bundle, "onnxruntime") as backend:
        for turn in range(5000):
            windows = [window[turn % len(window)] for window in bundle.known.windows]
            start = time.perf_counter()
            backend.infer(0b111, windows)
            times.append(time.perf_counter() - start)
    return 1e6 * np.median(times)


def report(seeds, plain):
    first, rows = seeds[0], []
    for subset, specialist in SPECIALISTS.items():
        own = f"{first.draws(subset, kind='singles')[0]:.1f}" if "+" not in subset else "-"
        over_seeds, least = (
            spread([seed.draws(subset)[0] for seed in seeds]),
            spelt(first.least_gain(subset), "+.1f"),
        )
        rows.append([subset, spelt(first.draws(subset)), over_seeds, str(specialist), own, least])
        rows[-1].append(f"{plain.draws(subset)[0]:.1f}")
    means = [
        spelt(first.mean()),
        spread([seed.mean()[0] for seed in seeds]),
        f"{np.mean([*SPECIALISTS.values()]):.1f}",
    ]
    header = [
        "sensors",
        "accuracy, %",
        "three seeds",
        "specialist",
        "baseline",
        "least gain on a subset",
        "plain",
    ]
    table(header, [*rows, ["mean", *means, "-", "-", f"{plain.mean()[0]:.1f}"]])
    rows = [
        [
            subset,
            f"{first.ece(subset):.3f}",
            spread([seed.ece(subset) for seed in seeds], ".3f"),
            spelt(first.draws(subset, "confidence") - first.draws(subset), "+.1f"),
            spelt(first.draws(subset, "coverage")),
            f"{first.draws(subset, 'label_set_size')[0] / 100:.2f}",
        ]
        for subset in SPECIALISTS
    ]
    means = [
        "mean",
        f"{first.mean_ece():.3f}",
        spread([seed.mean_ece() for seed in seeds], ".3f"),
        "-",
        "-",
        "-",
    ]
    table(
        ["sensors", "ECE", "three seeds", "confidence less accuracy", "coverage, %", "set size"],
        [*rows, means],
    )


def targets(pooled):
    gaps = [
        interval(pooled.draws(subset, "confidence") - pooled.draws(subset))
        for subset in SPECIALISTS
    ]
    gains = [gain for gain in map(pooled.least_gain, SPECIALISTS) if gain is not None]
    return {
        "all sensors at least 90%": pooled.draws(FULL)[0] >= 90,
        "mean at least 78%": pooled.mean()[0] >= 78,
        "none clearly below its specialist": all(
            interval(pooled.draws(s))[1] >= at for s, at in SPECIALISTS.items()
        ),
        "none clearly below a subset of its own": all(interval(gain)[1] >= 0 for gain in gains),
        "mean ECE at most 0.05": pooled.mean_ece() <= 0.05,
        "no confidence clearly off": all(low <= 0 <= high for low, high in gaps),
        "no coverage clearly under 90%": all(
            interval(pooled.draws(s, "coverage"))[1] >= 90 for s in SPECIALISTS
        ),
    }


def shapes(work):
    folder = work / "shapes"
    if not folder.exists():
        write_shapes(folder)
    drives = sorted(folder.glob("shapes-*"))
    for name, options in (("defaults", []), ("no shapes", VARIANTS["no shapes"])):
        build(folder / name, folder / "rig.toml", drives[:5], options, ["--layout=masked"])
        accuracy = audit(folder / name, drives[5:], "audit.json")["subsets"][0]["accuracy"]
        print(f"Simulated drives whose class lies in the order of events, {name}: {accuracy:.1%}")


def borealtc(args):
    source, rig = DATA / "borealtc", args.work / "rig.toml"
    if not rig.exists():
        copy_runs(find_runs(source), args.work)
    listed = csv.DictReader((source / "folds.csv").read_text().splitlines())
    fold_of = {
        args.work / "drives" / f"{CLASSES[row['class']]}-{row['run']}": int(row["fold"])
        for row in listed
    }
    folds = range(args.inner, 5)
    runs = {f"seed {seed}": ([f"--seed={seed}"], []) for seed in SEEDS}
    runs |= {
        name: ([*options, "--without=baselines"], ["--layout=masked"])
        for name, options in VARIANTS.items()
    }
    home = args.work / ("inner" if args.inner else "outer")

    def one(name, fold):
        folder, tested = (
            home / name / str(fold),
            [drive for drive, at in fold_of.items() if at == fold],
        )
        build(
            folder,
            rig,
            [drive for drive, at in fold_of.items() if at != fold and at in folds],
            *runs[name],
        )
        return audit(folder, tested, "audit.json"), audit(folder, tested, "noisy.json", NOISE)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {name: [pool.submit(one, name, fold) for fold in folds] for name in runs}
    clean, noisy = (
        {name: Pooled([job.result()[at] for job in jobs[name]]) for name in runs} for at in (0, 1)
    )
    seeds = [clean[f"seed {seed}"] for seed in SEEDS]
    report(seeds, clean["no dropout and no votes"])
    rows = [
        [
            name,
            f"{each.draws(FULL)[0]:.1f}",
            f"{each.mean()[0]:.1f}",
            spelt(each.mean() - seeds[0].mean(), "+.1f") if each is not seeds[0] else "-",
            f"{each.mean_ece():.3f}",
            f"{noisy[name].draws(FULL)[0]:.1f}",
        ]
        for name, each in clean.items()
    ]
    table(["recipe", "all sensors", "mean", "against seed 0", "ECE", "noisy IMU"], rows)
    met = list(map(targets, seeds))
    table(
        ["target", "seeds that meet it"],
        [[name, f"{sum(each[name] for each in met)} of 3"] for name in met[0]],
    )
    leaked, rest = (
        [run["name"] for run in seeds[0].runs if run["seen_as"]],
        Pooled(seeds[0].audits, leaked=False),
    )
    print(f"\nRuns whose data is also in another fold: {', '.join(leaked) or 'none'}.")
    print(
        f"Without them: {rest.draws(FULL)[0]:.1f}% with all sensors, and a mean of "
        f"{rest.mean()[0]:.1f}%."
    )
    seconds = [float(path.read_text()) for path in home.glob("seed */*/seconds")]
    print(f"Training a fold: {spread(seconds, '.0f')} s, with {os.cpu_count()} running at once.")
    print(
        f"One window with all sensors: {window_us(home / 'seed 0/1/bundle'):.0f} us at the median."
    )
    shapes(args.work)


def genesis(args):
    work = args.work / "genesis"
    audits = [benchmark_genesis.audit_fold(work, fold) for fold in benchmark_genesis.FOLDS]
    table(benchmark_genesis.HEADER, benchmark_genesis.score_rows(audits))
    met = benchmark_genesis.targets(audits)
    table(["target", "met"], [[name, "yes" if met[name] else "no"] for name in met])
    seconds = [float(path.read_text()) for path in work.glob("[0-9]/seconds")]
    print(f"\nTraining a fold: {spread(seconds, '.0f')} s.")
    bundles = work / "0/bundle", benchmark_genesis.class_bundle(work)
    # In turns, so that a change in the machine's load meets both.
    number_us, class_us = np.median([list(map(window_us, bundles)) for _ in range(5)], axis=0)
    print(f"One window with all sensors: {number_us:.0f} us, and {class_us:.0f} us for a class.")


def main():
    parts = {"borealtc": borealtc, "genesis": genesis}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/accuracy"))
    parser.add_argument("--only", choices=parts, help="run one data set's part")
    parser.add_argument(
        "--inner",
        action="store_true",
        help="leave out BorealTC's fold 0 and the Genesis, as when choosing defaults",
    )
    args = parser.parse_args()
    only = "borealtc" if args.inner else args.only
    for name in [only] if only else parts:
        parts[name](args)


if __name__ == "__main__":
    main()
