"""The runtime on log time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from limphome.runtime.backends import open_backend
from limphome.runtime.backends.base import TOLERANCES, Backend
from limphome.runtime.bundle import Bundle, as_bundle
from limphome.runtime.core import Core
from limphome.runtime.decoders.can import SENDER_HOLD_NS
from limphome.runtime.drives import Drive, block_ns
from limphome.runtime.errors import CheckError, InputError
from limphome.runtime.faults import parse_faults
from limphome.runtime.health import State
from limphome.runtime.predictor import UNKNOWN_REGIME, Prediction, Predictor
from limphome.runtime.rig import Rig
from limphome.runtime.units import FOREVER, SECOND, PathLike

SAME_BACKEND_TOLERANCE = 1e-5


def as_driven(drive: Drive) -> Drive:
    """A recording of a run is read with the rig that ran, if the model fits it: its timeouts may differ."""
    recording = drive.recording
    if recording and recording.header.model and not drive.rig.model_difference(recording.rig):
        drive.rig = recording.rig
    return drive


def replay(
    bundle: Bundle | PathLike, drive: PathLike, *, faults: Iterable[str] = (), backend: str = "auto"
) -> Iterator[Prediction]:
    """Yield the prediction for every tick of a drive, with `t` on the drive's own clock."""
    with open_backend(as_bundle(bundle), backend) as runner:
        for block in replay_on(runner, drive, faults):
            yield from block


def replay_on(runner: Backend, drive: PathLike, faults: Iterable[str]) -> Iterator[list[Prediction]]:
    bundle = runner.bundle
    opened = as_driven(Drive(drive, bundle.rig))
    _, steps = opened.steps(parse_faults(faults, bundle.rig, bundle.profiles))
    return map(Predictor(opened.rig, runner, bundle.calibration, batched=True).predict, steps)


@dataclass
class ReplayCheck:
    tolerance: float = 0.0  # the widest that any tick was given
    ticks: int = 0
    unrecorded: int = 0  # further ticks, which cannot be redone for want of arrays that were left out
    gaps: int = 0
    in_gaps: int = 0  # further ticks, in a gap or too soon after one to be redone
    disagreements: int = 0
    largest_difference: float = 0.0  # between probabilities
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

    def add(self, recorded: Prediction, replayed: Prediction, tolerance: float) -> None:
        self.tolerance = max(self.tolerance, tolerance)
        self.ticks += 1
        pairs = zip(recorded.probs or (), replayed.probs or (), strict=False)
        difference = max((abs(one - other) for one, other in pairs), default=0.0)
        self.largest_difference = max(self.largest_difference, difference)
        problems = [
            f"{name} was {getattr(recorded, name)} and is now {getattr(replayed, name)}"
            for name in ("t", "present", "absent", "regimes", "no_answer")
            if getattr(recorded, name) != getattr(replayed, name)
        ]
        if not difference <= tolerance:
            problems.append(f"a probability differs by {difference:.2g}")
        if problems:
            self.disagreements += 1
            self.first_disagreement = self.first_disagreement or f"at {recorded.t:.3f} s, {problems[0]}"


def check_replay(bundle: Bundle | PathLike, drive: PathLike, *, backend: str = "auto") -> ReplayCheck:
    """Redo a run from its raw data, with the rig and calibration that it recorded, and compare every tick."""
    with open_backend(as_bundle(bundle), backend) as runner:
        return check_on(runner, drive)


def check_on(runner: Backend, drive: PathLike) -> ReplayCheck:
    bundle = runner.bundle
    recording = Drive(drive, bundle.rig).recording
    if recording is None or (facts := recording.header.model) is None:
        raise InputError(f"{drive} holds no predictions to compare with: only `limphome run` records them.")
    if facts.graphs_hash != bundle.graphs_hash or bundle.rig.model_difference(recording.rig):
        raise InputError(f"{drive} was recorded with another model than {bundle.folder}.")
    core, gap_end_s = Core(recording.rig), None
    check, ran_on = ReplayCheck(), facts.backend_description
    predictor = Predictor(recording.rig, runner, facts.calibration)
    for block, stretch in recording.stretches(block_ns(recording.rig)):
        recorded, replayed = stretch.predictions(), predictor.predict(core.step(block))
        takeovers = {event.t_ns: event.name for event in stretch.events() if event.kind == "backend"}
        if block.gap:
            # The back end may have changed over unrecorded, unless it is the one that stands by.
            ran_on = ran_on if facts.backend == "onnxruntime" else ""
            gap_end_s, check.in_gaps = block.until_ns / SECOND, check.in_gaps + len(recorded)
            continue
        if len(recorded) != len(replayed):
            raise InputError(f"The recording {drive} is damaged: a tick has no prediction.")
        for t_ns, before, now in zip(block.ticks_ns.tolist(), recorded, replayed, strict=True):
            ran_on = takeovers.get(t_ns, ran_on)
            if gap_end_s is not None and _hangs_on_gap(before, now, now.t - gap_end_s, recording.rig):
                check.in_gaps += 1
            elif State.UNRECORDED.word in now.absent.values():
                check.unrecorded += 1
            else:
                same = ran_on == runner.description
                check.add(before, now, SAME_BACKEND_TOLERANCE if same else TOLERANCES[bundle.manifest.precision])
    check.gaps = len(recording.gaps)
    if not check.ticks:
        lack = " whose raw data was recorded" if check.unrecorded or check.in_gaps else ""
        raise InputError(f"{drive} holds no tick to compare with{lack}.")
    return check


def _hangs_on_gap(recorded: Prediction, replayed: Prediction, since_s: float, rig: Rig) -> bool:
    """Tell whether the run's decision at this tick may rest on something that a gap before it has lost."""
    reasons = {reason for _, reason in recorded.absent.items() ^ replayed.absent.items()}
    # Whether a rate near its limit counts as wrong depends on all that came before.
    if State.UNRECORDED.word in reasons or State.RATE.word in reasons:
        return True
    unheard = [each for each in rig.regimes if replayed.regimes[each.name] != recorded.regimes.get(each.name)]
    if any(
        replayed.regimes[each.name] == UNKNOWN_REGIME and since_s * SECOND < each.timeouts_ns[0] for each in unheard
    ):
        return True
    longest_ns = max(timeout for sensor in rig.sensors for timeout in sensor.timeouts_ns if timeout < FOREVER)
    return bool(reasons) and since_s * SECOND < SENDER_HOLD_NS + longest_ns
