"""Results as text for the terminal."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from limphome.runtime import Bundle, Inspection, Prediction, ReplayCheck, RunSummary
from limphome.runtime.common.terminal import tabulate
from limphome.runtime.inference.confidence import Calibration
from limphome.runtime.offline.inspect_file import Offer
from limphome.runtime.offline.labelling import LabelledSpan
from limphome.runtime.subsets import text_of

if TYPE_CHECKING:
    from limphome.calibration import Refit

MOST_OUTAGES_LISTED = 20


def inspection(found: Inspection) -> str:
    rows = [
        (
            name,
            str(sensor.rows),
            "-" if sensor.rate_hz is None else f"{sensor.rate_hz:.2f}",
            f"{sensor.declared_rate_hz:g}",
            "-" if sensor.max_gap_s is None else f"{sensor.max_gap_s:.3f}",
            str(sensor.rejected),
            str(len(sensor.outages)),
        )
        for name, sensor in found.sensors.items()
    ]
    lines = [
        f"{found.duration_s:.2f} s, from {found.start_s:.3f} s on the drive's clock.",
        tabulate(
            ("sensor", "rows", "rate (Hz)", "declared", "max gap (s)", "rejected", "outages"), rows
        ),
    ]
    for name, sensor in found.sensors.items():
        lines += [
            f"{name} out from {outage.start_s:.3f} to {outage.end_s:.3f} s: {outage.reason}"
            for outage in sensor.outages[:MOST_OUTAGES_LISTED]
        ]
        if len(sensor.outages) > MOST_OUTAGES_LISTED:
            lines.append(
                f"{name}: {len(sensor.outages) - MOST_OUTAGES_LISTED} more outages; --json lists "
                "all."
            )
        settings = ", ".join(f"{key} = {value:g}" for key, value in sensor.suggested.items())
        if settings:
            lines.append(f"{name}: this drive suggests {settings}.")
    for name, bus in found.buses.items():
        if bus.error_frames or bus.dropped_frames:
            lines.append(
                f"Link {name}: {bus.error_frames} error frames, and {bus.dropped_frames} that the "
                "kernel dropped."
            )
    lines += [
        f"Gap from {gap.start_s:.3f} to {gap.end_s:.3f} s: {gap.cause}."
        for gap in found.gaps[:MOST_OUTAGES_LISTED]
    ]
    if found.stalls:
        longest = max(end - start for start, end in found.stalls)
        lines.append(f"Stalls of the host: {len(found.stalls)}, the longest of {longest:.3f} s.")
    return "\n".join(lines)


def offers(found: Iterable[Offer]) -> Iterator[str]:
    for offer in found:
        facts = [
            offer.detail,
            f"{offer.count} times" if offer.count else "",
            f"{offer.rate_hz:.4g} Hz" if offer.rate_hz else "",
        ]
        yield "  ".join(filter(None, [offer.name, ", ".join(filter(None, facts))]))
        yield from textwrap.wrap(
            ", ".join(offer.signals), 110, initial_indent="    ", subsequent_indent="    "
        )


def calibration(fitted: Calibration) -> str:
    rows = [
        (text_of(fit.sensors), str(fit.windows), f"{fit.accuracy:.1%}", f"{fit.temperature:.2f}")
        for fit in fitted.subsets
    ]
    table = tabulate(("sensors", "windows", "accuracy", "temperature"), rows)
    return f"On {len(fitted.groups)} groups, each judged by a model that never saw it:\n{table}"


def refit(found: "Refit") -> str:
    rows = [
        (
            text_of(subset.sensors),
            str(subset.after.windows),
            f"{subset.old.accuracy:.1%} > {subset.new.accuracy:.1%}",
            *(
                f"{getattr(subset.before, name):{form}} > {getattr(subset.after, name):{form}}"
                for name, form in (("confidence", ".1%"), ("ece", ".3f"), ("coverage", ".1%"))
            ),
            f"{subset.old.temperature:.2f} > {subset.new.temperature:.2f}",
        )
        for subset in found.subsets
    ]
    lines = [
        f"Before > after, on {len(found.groups)} groups. After, each group is scored by a fit "
        "that never saw it.",
        tabulate(
            (
                "sensors",
                "windows",
                "expected accuracy",
                "confidence",
                "ECE",
                "coverage",
                "temperature",
            ),
            rows,
        ),
    ]
    if found.kept:
        lines.append(
            f"Too little data, so left as they were: {', '.join(map('+'.join, found.kept))}."
        )
    return "\n".join(lines)


def labels(spans: Iterable[LabelledSpan]) -> str:
    rows = [
        (
            span.label or "(no label)",
            f"{span.start_s:.3f}",
            "the end" if span.end_s is None else f"{span.end_s:.3f}",
            ", ".join(map("=".join, span.tags.items())),
        )
        for span in spans
    ]
    return tabulate(("label", "from (s)", "to (s)", "tags"), rows)


def paths(bundle: Bundle) -> str:
    rows = [
        (
            text_of(path.sensors or ["(masked)"]),
            path.graph,
            f"{(bundle.folder / path.graph).stat().st_size / 1000:.0f}",
        )
        for path in bundle.manifest.paths
    ]
    return tabulate(("path", "graph", "kB"), rows)


def absences(prediction: Prediction) -> str:
    return ", ".join(f"{name}: {reason}" for name, reason in prediction.absent.items())


def timeline(predictions: Iterable[Prediction]) -> Iterator[str]:
    """Yield a line for each stretch of ticks with the same sensors and reasons for absence."""
    for (sensors, absent), ticks in groupby(
        predictions, lambda tick: (text_of(tick.present), absences(tick))
    ):
        times: list[float] = []
        labels: Counter[str] = Counter()
        confidence = 0.0
        for tick in ticks:
            times[1:] = [tick.t]
            if tick.label is not None:
                labels[tick.label] += 1
                confidence += tick.confidence or 0
        answer = "no answer"
        if labels:
            answer = (
                f"mostly {labels.most_common(1)[0][0]}, mean confidence "
                f"{confidence / labels.total():.0%}"
            )
        yield f"{times[0]:8.2f} to {times[-1]:8.2f} s  {sensors or 'no sensor'}: {answer}" + (
            f"  ({absent})" if absent else ""
        )


def run(summary: RunSummary) -> str:
    lost = [(summary.undelivered, "lost by a slow reader"), (summary.unsent, "not sent on the bus")]
    return (
        f"Ran for {summary.duration_s:.1f} s: {summary.ticks} ticks, {summary.answered} with an "
        f"answer, {summary.skipped} "
        f"skipped{''.join(f', {count} {how}' for count, how in lost if count)}. The recording is "
        f"in {summary.folder}."
    )


def replay_check(check: ReplayCheck) -> str:
    sentences = [
        f"All {check.ticks} ticks agree with the recording: the same subsets, and probabilities "
        f"within {check.largest_difference:.1e} ({check.tolerance:g} allowed)."
    ]
    if check.unrecorded:
        sentences.append(
            f"{check.unrecorded} more cannot be redone: their arrays were not recorded."
        )
    if check.gaps:
        sentences.append(
            f"Gaps: {check.gaps}. {check.in_gaps} ticks in or just after them cannot be redone."
        )
    return " ".join(sentences)
