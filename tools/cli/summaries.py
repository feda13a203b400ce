"""Results as text for the terminal."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING

from limphome.runtime import Bundle, Inspection, Prediction, ReplayCheck, RunSummary
from limphome.runtime.common.terminal import tabulate
from limphome.runtime.inference.calibration import Calibration
from limphome.runtime.inference.kinds.base import Fit
from limphome.runtime.inference.kinds.classes import SubsetFit
from limphome.runtime.inference.kinds.numbers import NumberFit
from limphome.runtime.inference.prediction import Answer, ClassAnswer, NumberAnswer, within
from limphome.runtime.offline.inspect_file import Offer
from limphome.runtime.offline.labelling import LabelledSpan
from limphome.runtime.rig.targets import SHORT_NAME
from limphome.runtime.subsets import text_of

if TYPE_CHECKING:
    from limphome.calibration import Refit
    from limphome.calibration.refit import SubsetRefit

MOST_OUTAGES_LISTED = 20
REFIT_FIGURES = {"confidence": ".1%", "ECE": ".3f", "coverage": ".1%"}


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


def _fit_cells(fit: Fit) -> dict[str, str]:
    """Return a fit's figures by their headings."""
    if isinstance(fit, NumberFit):
        return {"RMSE": f"{fit.rmse:.4g}", "width": f"{fit.width:.4g}"}
    assert isinstance(fit, SubsetFit)
    return {"accuracy": f"{fit.accuracy:.1%}", "temperature": f"{fit.temperature:.2f}"}


def _table(target: str, rows: Sequence[dict[str, str]]) -> str:
    """A table for `[task] classes` has no title."""
    table = tabulate(list(rows[0]), [list(row.values()) for row in rows])
    return table if target == SHORT_NAME else f"{target}:\n{table}"


def calibration(fitted: Calibration) -> str:
    lines = [f"On {len(fitted.groups)} groups, each judged by a model that never saw it:"]
    by_target: dict[str, Sequence[Fit]] = {SHORT_NAME: fitted.subsets} if fitted.subsets else {}
    by_target |= {name: own.subsets for name, own in fitted.targets.items() if own.subsets}
    for target, fits in by_target.items():
        rows = [
            {"sensors": text_of(fit.sensors), "windows": str(fit.windows), **_fit_cells(fit)}
            for fit in fits
        ]
        lines.append(_table(target, rows))
    return "\n".join(lines)


def _refit_row(subset: "SubsetRefit") -> dict[str, str]:
    row = {"sensors": text_of(subset.sensors), "windows": str(subset.after.windows)}
    old = _fit_cells(subset.old)
    new = _fit_cells(subset.new)
    promised, other = old
    row[f"expected {promised}"] = f"{old[promised]} > {new[promised]}"
    for heading, form in REFIT_FIGURES.items():
        before = getattr(subset.before, heading.lower())
        if before is not None:
            row[heading] = f"{before:{form}} > {getattr(subset.after, heading.lower()):{form}}"
    row[other] = f"{old[other]} > {new[other]}"
    return row


def refit(found: "Refit") -> str:
    lines = [
        f"Before > after, on {len(found.groups)} groups. After, each group is scored by a fit "
        "that never saw it."
    ]
    for target, subsets in groupby(found.subsets, lambda subset: subset.target):
        lines.append(_table(target, list(map(_refit_row, subsets))))
    if found.kept:
        lines.append(
            f"Too little data, so left as they were: {', '.join(map(text_of, found.kept))}."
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
        summaries: dict[str, _Stretch] = {}
        for tick in ticks:
            times[1:] = [tick.t]
            for target, answer in tick.answers().items():
                summaries.setdefault(target, _Stretch()).add(answer)
        texts = [f"{target} {own.text()}".lstrip() for target, own in summaries.items()]
        line = (
            f"{times[0]:8.2f} to {times[-1]:8.2f} s  {sensors or 'no sensor'}: {'; '.join(texts)}"
        )
        yield f"{line}  ({absent})" if absent else line


@dataclass
class _Stretch:
    """One target's answers over a stretch of ticks."""

    ticks: int = 0
    answered: int = 0
    labels: Counter[str | None] = field(default_factory=Counter)
    confidence: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf
    half_width: float = 0.0

    def add(self, answer: Answer) -> None:
        self.ticks += 1
        if answer.no_answer:
            return
        self.answered += 1
        if isinstance(answer, ClassAnswer):
            self.labels[answer.label] += 1
            self.confidence += answer.confidence or 0
        elif isinstance(answer, NumberAnswer) and answer.value is not None:
            self.lowest = min(self.lowest, answer.value)
            self.highest = max(self.highest, answer.value)
            self.half_width += answer.half_width

    def text(self) -> str:
        if 0 < self.answered < self.ticks:
            return f"{self._answers()}, and no answer at {self.ticks - self.answered} ticks"
        return self._answers()

    def _answers(self) -> str:
        if self.labels:
            commonest = self.labels.most_common(1)[0][0]
            return f"mostly {commonest}, mean confidence {self.confidence / self.answered:.0%}"
        if self.lowest <= self.highest:
            margin = self.half_width / self.answered
            lowest, highest = (within(value, margin) for value in (self.lowest, self.highest))
            return f"from {lowest} to {highest}, +/- {margin:.2g} on average"
        return "answered" if self.answered else "no answer"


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
        f"All {check.ticks} ticks agree with the recording: the same subsets, and answers "
        f"within {check.largest_difference:.1e} ({check.tolerance:g} allowed)."
    ]
    if check.unrecorded:
        sentences.append(
            f"{check.unrecorded} more cannot be redone: their arrays were not recorded."
        )
    if check.unrecorded_tensors:
        sentences.append(f"{check.unrecorded_tensors} tensors were not recorded, so not compared.")
    if check.gaps:
        sentences.append(
            f"Gaps: {check.gaps}. {check.in_gaps} ticks in or just after them cannot be redone."
        )
    return " ".join(sentences)
