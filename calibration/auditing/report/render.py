"""An audit as text for the terminal, and as one self-contained page."""

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from pathlib import Path

from limphome.calibration.auditing.collect.timeline import Timeline
from limphome.calibration.auditing.report import wording
from limphome.calibration.auditing.report.figures import (
    Figure,
    Words,
    counted,
    decimals,
    duration,
    joined,
    percent,
    words_for,
)
from limphome.calibration.auditing.results import Audit, Check, TargetAudit
from limphome.runtime.common.terminal import tabulate
from limphome.runtime.subsets import text_of

WIDTH = 110
MOST_ROWS = 31  # of a table in the terminal
MOST_USED = 8
MAIN_FIGURES = 2  # of those beside a score, for a narrow table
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
    parts = ["\n".join(map(_wrapped, paragraphs))]
    for target in audit.all_targets:
        tables = _tables(audit, target)
        if audit.targets:
            tables[0] = f"{target.target}:\n{tables[0]}"
        parts += tables
    methods = (wording.method(target) for target in audit.all_targets if target.scored)
    return "\n\n".join([*parts, *map(_wrapped, dict.fromkeys(methods))])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _tables(audit: Audit, target: TargetAudit) -> list[str]:
    words = words_for(target.measure)
    tables = [_subsets(audit, target, words)]
    checks = [check for check in audit.checks if check.target == target.target]
    if checks and (target.scored or any(check.gates for check in checks)):
        rows = [(check.what, *_figure_and_limit(check, words), check.outcome) for check in checks]
        tables.append(tabulate(("check", "measured", "limit", "outcome"), rows))
    if target.against:
        compared = [
            (
                text_of(subset.sensors),
                words.score(subset.ours.score),
                words.score(subset.theirs.score),
                words.gain(subset.gain),
            )
            for subset in target.against.subsets[:MOST_ROWS]
        ]
        tables.append(tabulate(("sensors", audit.bundle, target.against.bundle, "gain"), compared))
    return tables


def _subsets(audit: Audit, target: TargetAudit, words: Words) -> str:
    listed = target.subsets
    if len(listed) > MOST_ROWS:
        singles = [subset for subset in listed if len(subset.sensors) == 1]
        used = [subset for subset in listed if len(subset.sensors) > 1 and subset.ticks_in_use]
        used.sort(key=lambda subset: -subset.ticks_in_use)
        listed = used[:MOST_USED] + singles
    rows = []
    for subset in listed:
        row = {
            "sensors": text_of(subset.sensors),
            "in use": percent(subset.ticks_in_use / audit.ticks),
        }
        if subset.expected_score is not None:
            row["promised"] = words.score(subset.expected_score)
        if target.scored:
            row[words.title] = words.score(subset.intervals.get(target.measure.name))
            row |= dict(list(words.calibration(subset).items())[:MAIN_FIGURES])
        else:
            row |= words.label_free(subset)
        rows.append(row)
    return tabulate(list(rows[0]), [list(row.values()) for row in rows])


def _figure_and_limit(check: Check, words: Words) -> tuple[str, str]:
    spellings: dict[str, Callable[[Figure], str]] = {
        "floor": words.score,
        "ece": decimals,
        "coverage": percent,
    }
    spell = spellings.get(check.name, words.gain)
    return spell(
        check.estimate
    ), f"{'at least' if check.at_least else 'at most'} {spell(check.limit)}"


def _line(pairs: Iterable[tuple[float, float | None]], top: float = 1) -> str:
    """Return an SVG path through points on a plot 100 high, whose values run from 0 to `top`.

    None breaks the line.
    """
    runs = (
        list(run) for missing, run in groupby(pairs, lambda pair: pair[1] is None) if not missing
    )
    return "".join(
        "M" + " ".join(f"{x:.4g},{100 * (1 - (y or 0) / top):.3g}" for x, y in run) + "h0"
        for run in runs
    )


def _top_of(target: TargetAudit, values: Iterable[float | None]) -> float:
    """Return the top of a plot of these values: 1, or for errors a round number above them all."""
    highest = max(filter(None, values), default=0)
    if not (target.measure.is_error and highest):
        return 1
    step = 10.0 ** math.floor(math.log10(highest))
    return step * math.ceil(highest / step)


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
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    spellings = (percent, decimals, duration, joined, counted)
    environment.filters.update(
        {spelling.__name__: spelling for spelling in spellings},
        line=_line,
        paths=_paths,
        gaps=_gaps,
    )
    environment.globals.update(
        zip=zip,
        figure_and_limit=_figure_and_limit,
        words_for=words_for,
        method=wording.method,
        top_of=_top_of,
        MAIN_FIGURES=MAIN_FIGURES,
    )
    return environment.get_template("page.html").render(audit=audit)
