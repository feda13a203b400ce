"""An audit as text for the terminal, and as one self-contained page."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from importlib.resources import files
from itertools import groupby
from pathlib import Path

from limphome.calibration.auditing.collect.timeline import Timeline
from limphome.calibration.auditing.report import wording
from limphome.calibration.auditing.report.wording import decimals, percent, points
from limphome.calibration.auditing.results import Audit, Check
from limphome.runtime.common.terminal import tabulate
from limphome.runtime.subsets import text_of

WIDTH = 110
MOST_ROWS = 31  # of a table in the terminal
MOST_USED = 8
MOST_OF_A_KIND = 3  # of findings
PAGE_TITLE = b"<title>Limphome audit: "


def report_text(audit: Audit) -> str:
    paragraphs = [
        *audit.cautions,
        *(f"{question}: {text}" for question, text in audit.answer.items()),
    ]
    for kind in dict.fromkeys(finding.kind for finding in audit.findings):
        texts = [f"- {finding.text}" for finding in audit.findings if finding.kind == kind]
        paragraphs += texts[:MOST_OF_A_KIND]
        if len(texts) > MOST_OF_A_KIND:
            paragraphs[-1] += (
                f" The page and the JSON have {len(texts) - MOST_OF_A_KIND} more like it."
            )
    parts = ["\n".join(map(_wrapped, paragraphs)), _subsets(audit)]
    if audit.scored or any(check.gates for check in audit.checks):
        rows = [(check.what, *_figure_and_limit(check), check.outcome) for check in audit.checks]
        parts.append(tabulate(("check", "measured", "limit", "outcome"), rows))
    if audit.against:
        compared = [
            (
                text_of(subset.sensors),
                percent(subset.ours.accuracy),
                percent(subset.theirs.accuracy),
                points(subset.gain),
            )
            for subset in audit.against.subsets[:MOST_ROWS]
        ]
        parts.append(
            tabulate(("sensors", audit.bundle, audit.against.bundle, "difference"), compared)
        )
    if audit.scored:
        parts.append(_wrapped(wording.method(audit)))
    return "\n\n".join(parts)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _subsets(audit: Audit) -> str:
    labelled = audit.scored
    listed = audit.subsets
    if len(listed) > MOST_ROWS:
        used = sorted(
            (subset for subset in listed if len(subset.sensors) > 1),
            key=lambda subset: -subset.ticks_in_use,
        )
        listed = [subset for subset in used[:MOST_USED] if subset.ticks_in_use] + [
            s for s in listed if len(s.sensors) == 1
        ]
    rows = [
        (
            text_of(subset.sensors),
            percent(subset.ticks_in_use / audit.ticks),
            percent(subset.expected_accuracy),
            *(
                (
                    percent(subset.intervals.get("accuracy")),
                    percent(subset.confidence),
                    decimals(subset.ece),
                )
                if labelled
                else (percent(subset.mean_confidence), percent(subset.agreement))
            ),
        )
        for subset in listed
    ]
    measured = ("accuracy", "confidence", "ECE") if labelled else ("confidence", "agrees with all")
    return tabulate(("sensors", "in use", "promised", *measured), rows)


def _figure_and_limit(check: Check) -> tuple[str, str]:
    spell = {"floor": percent, "ece": decimals}.get(check.name, points)
    return spell(
        check.estimate
    ), f"{'at least' if check.name in ('floor', 'uplift') else 'at most'} {spell(check.limit)}"


def _line(pairs: Iterable[tuple[float, float | None]]) -> str:
    """Return an SVG path through points on a plot 100 high, whose values run from 0 to 1.

    None breaks the line.
    """
    runs = (
        list(run) for missing, run in groupby(pairs, lambda pair: pair[1] is None) if not missing
    )
    return "".join(
        "M" + " ".join(f"{x:.4g},{100 * (1 - (y or 0)):.3g}" for x, y in run) + "h0" for run in runs
    )


def _paths(timeline: Timeline) -> list[tuple[int, int, list[str]]]:
    """Return the stretches of steps in which the same sensors were present most of the time."""
    shares = zip(*timeline.absent.values(), strict=True)
    steps = [
        [
            name
            for name, out in zip(timeline.absent, share, strict=True)
            if out is not None and out <= 0.5
        ]
        for share in shares
    ]
    runs = [(value, list(run)) for value, run in groupby(range(len(steps)), steps.__getitem__)]
    return [(run[0], len(run), value) for value, run in runs]


def _gaps(shares: Sequence[float | None]) -> str:
    """Return an SVG path of a sensor's outages, as high at each step as their share of it."""
    heights = [max(3, math.ceil(10 * share)) if share else 0 for share in shares]
    runs = [
        (height, list(run))
        for height, run in groupby(range(len(heights)), heights.__getitem__)
        if height
    ]
    return "".join(f"M{run[0]},10v-{height}h{len(run)}v{height}z" for height, run in runs)


def is_report_html(path: Path) -> bool:
    with path.open("rb") as file:
        return PAGE_TITLE in file.read(2**12)


def report_html(audit: Audit) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    spellings = (percent, points, decimals, wording.duration, wording.joined, wording.counted)
    environment.filters.update(
        {spelling.__name__: spelling for spelling in spellings},
        line=_line,
        paths=_paths,
        gaps=_gaps,
    )
    environment.globals.update(zip=zip, figure_and_limit=_figure_and_limit)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(audit=audit, method=wording.method(audit))
