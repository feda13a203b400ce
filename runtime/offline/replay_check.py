"""Redoing a run from its raw data, and comparing every tick with what it recorded."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from limphome.runtime.common.types import NEVER, PathLike
from limphome.runtime.core.health.states import State
from limphome.runtime.core.pipeline import Core, Step
from limphome.runtime.drives.drive import Drive, block_ns
from limphome.runtime.errors import CheckError, InputError
from limphome.runtime.inference.backends.base import TOLERANCES, Backend
from limphome.runtime.inference.backends.selection import open_backend
from limphome.runtime.inference.bundle import Bundle, as_bundle
from limphome.runtime.inference.calibration import Calibration
from limphome.runtime.inference.prediction import Prediction, TensorAnswer
from limphome.runtime.inference.predictor import UNKNOWN_REGIME, Predictor
from limphome.runtime.offline.gap_reach import SensorReach, regime_may_differ
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import TensorTarget

log = logging.getLogger(__name__)

SAME_BACKEND_TOLERANCE = 1e-5


@dataclass
class ReplayCheck:
    tolerance: float = 0.0  # the widest that any tick was given
    ticks: int = 0
    # Further ticks, which cannot be redone for want of arrays that were left out.
    unrecorded: int = 0
    gaps: int = 0
    in_gaps: int = 0  # further ticks, in a gap or too soon after one to be redone
    disagreements: int = 0
    # Between probabilities, or as a share of a number's deviation or a tensor's largest value.
    largest_difference: float = 0.0
    unrecorded_tensors: int = 0  # answers whose values were left out, and so are not compared
    first_disagreement: str | None = None

    @property
    def passed(self) -> bool:
        return self.disagreements == 0

    @property
    def problem(self) -> str:
        where = f"on {self.disagreements} of {self.ticks} ticks, first {self.first_disagreement}"
        return f"The replay differs from the recording {where}."

    def require(self) -> None:
        """Raise CheckError unless the check has passed."""
        if not self.passed:
            raise CheckError(self.problem)

    def add(self, t_s: float, problems: Sequence[str]) -> None:
        """Count a tick that was compared."""
        self.ticks += 1
        if problems:
            self.disagreements += 1
            self.first_disagreement = self.first_disagreement or f"at {t_s:.3f} s, {problems[0]}"


def _state_of(prediction: Prediction, sensor: str) -> State:
    return State.of_word(prediction.absent.get(sensor, State.PRESENT.word))


class _Comparison:
    """Compares each tick, but for what gaps and left-out arrays can have affected."""

    def __init__(self, rig: Rig, calibration: Calibration) -> None:
        self.check = ReplayCheck()
        self._answerers = calibration.answerers(rig)
        self._rig = rig
        self._reaches = {sensor.name: SensorReach(rig, sensor) for sensor in rig.sensors}
        self._gap_end_ns = NEVER
        # The sensors of which some were left out since the last gap.
        self._lacking_arrays: set[str] = set()

    def follow(self, step: Step) -> None:
        for reach in self._reaches.values():
            reach.add(step)
        if step.block.gap:
            self._gap_end_ns = step.block.until_ns
            self._lacking_arrays.clear()
        for name, arrivals in zip(self._reaches, step.arrivals, strict=True):
            if arrivals.unrecorded is not None:
                self._lacking_arrays.add(name)

    def compare(
        self, t_ns: int, recorded: Prediction, replayed: Prediction, tolerance: float
    ) -> None:
        problems, excused = self._compare_decisions(t_ns, recorded, replayed)
        lacks_arrays = any(
            _state_of(replayed, name) == State.UNRECORDED for name in self._lacking_arrays
        )
        if not problems and lacks_arrays:
            self.check.unrecorded += 1
        elif not problems and excused:
            self.check.in_gaps += 1
        else:
            self.check.add(
                recorded.t, problems or self._compare_answers(recorded, replayed, tolerance)
            )

    def _compare_decisions(
        self, t_ns: int, recorded: Prediction, replayed: Prediction
    ) -> tuple[list[str], bool]:
        """Return the disagreements, and whether missing data excuses some other difference."""
        problems = []
        excused = False
        for name, reach in self._reaches.items():
            before = _state_of(recorded, name)
            now = _state_of(replayed, name)
            if reach.may_differ(t_ns, before, now) or reach.may_have_other_rows(t_ns):
                excused = True
            elif before != now:
                problems.append(f"{name} was {before.word} and is now {now.word}")
        for regime in self._rig.regimes:
            band_before = recorded.regimes.get(regime.name)
            band_now = replayed.regimes[regime.name]
            if band_before == band_now:
                continue
            carrier = self._rig.links[regime.link].message_of(regime.signals[0])
            unrecorded = band_now == UNKNOWN_REGIME and carrier in self._lacking_arrays
            if unrecorded or regime_may_differ(
                self._rig, regime, band_now, t_ns - self._gap_end_ns
            ):
                excused = True
            else:
                problems.append(f"the regime {regime.name} was {band_before} and is now {band_now}")
        return problems, excused

    def _compare_answers(
        self, recorded: Prediction, replayed: Prediction, tolerance: float
    ) -> list[str]:
        self.check.tolerance = max(self.check.tolerance, tolerance)
        problems = [
            f"{name} was {getattr(recorded, name)} and is now {getattr(replayed, name)}"
            for name in ("t", "present", "no_answer")
            if getattr(recorded, name) != getattr(replayed, name)
        ]
        same_backend = tolerance == SAME_BACKEND_TOLERANCE
        for answerer in self._answerers:
            target = answerer.target
            before = recorded.answer_to(target)
            now = replayed.answer_to(target)
            if before.no_answer != now.no_answer:
                problems.append(
                    f"no_answer of {target.name} was {before.no_answer} and is now {now.no_answer}"
                )
            elif isinstance(before, TensorAnswer) and not before.no_answer:
                self.check.unrecorded_tensors += before.value is None
            difference = answerer.difference(before, now, same_backend=same_backend)
            self.check.largest_difference = max(self.check.largest_difference, difference)
            if not difference <= tolerance:
                what = "a probability" if target.short else target.name
                problems.append(f"{what} differs by {difference:.2g}")
        return problems


def check_replay(
    bundle: Bundle | PathLike, drive: PathLike, *, backend: str = "auto"
) -> ReplayCheck:
    """Redo a run from its raw data, rig and calibration, and compare every tick."""
    with open_backend(as_bundle(bundle), backend) as runner:
        return check_on(runner, drive)


def check_on(runner: Backend, drive: PathLike) -> ReplayCheck:
    bundle = runner.bundle
    opened = Drive(drive, bundle.rig)
    recording = opened.recording
    if recording is None or (facts := recording.header.model) is None:
        raise InputError(
            f"{drive} holds no predictions to compare with: only `limphome run` records them."
        )
    if facts.graphs_hash != bundle.graphs_hash or bundle.rig.model_difference(recording.rig):
        raise InputError(f"{drive} was recorded with another model than {bundle.folder}.")
    if opened.config.decode_with == "rig":
        log.warning(
            "%s is checked as it ran, so its decode_with does not apply to the check.", drive
        )
    core = Core(recording.rig)
    predictor = Predictor(recording.rig, runner, facts.calibration)
    comparison = _Comparison(recording.rig, facts.calibration)
    check = comparison.check
    ran_on = facts.backend_description
    for block, span in recording.spans(block_ns(recording.rig)):
        step = core.step(block)
        comparison.follow(step)
        recorded = span.predictions(recording.rig.targets_of(TensorTarget))
        if block.gap:
            # The back end may have changed over unrecorded, unless it is the one that stands by.
            ran_on = ran_on if facts.backend == "onnxruntime" else ""
            check.in_gaps += len(recorded)
            continue
        replayed = predictor.predict(step)
        if len(recorded) != len(replayed):
            raise InputError(f"The recording {drive} is damaged: a tick has no prediction.")
        takeovers = {event.t_ns: event.name for event in span.events() if event.kind == "backend"}
        for t_ns, before, now in zip(block.ticks_ns.tolist(), recorded, replayed, strict=True):
            ran_on = takeovers.get(t_ns, ran_on)
            same_backend = ran_on == runner.description
            tolerance = (
                SAME_BACKEND_TOLERANCE if same_backend else TOLERANCES[bundle.manifest.precision]
            )
            comparison.compare(t_ns, before, now, tolerance)
    check.gaps = len(recording.gaps)
    if not check.ticks:
        lack = " whose raw data was recorded" if check.unrecorded or check.in_gaps else ""
        raise InputError(f"{drive} holds no tick to compare with{lack}.")
    return check
