"""The runtime on log time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from limphome.runtime.backends import open_backend
from limphome.runtime.backends.base import TOLERANCES
from limphome.runtime.bundle import Bundle, as_bundle
from limphome.runtime.core import Core
from limphome.runtime.drives import Drive, block_ns
from limphome.runtime.errors import CheckError, InputError
from limphome.runtime.faults import parse_faults
from limphome.runtime.health import State
from limphome.runtime.predictor import Prediction, Predictor
from limphome.runtime.units import PathLike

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
    bundle = as_bundle(bundle)
    opened = as_driven(Drive(drive, bundle.rig))
    _, steps = opened.steps(parse_faults(faults, bundle.rig, bundle.profiles))
    with open_backend(bundle, backend) as runner:
        predictor = Predictor(opened.rig, runner, bundle.calibration, batched=True)
        for step in steps:
            yield from predictor.predict(step)


@dataclass
class ReplayCheck:
    tolerance: float = 0.0  # the widest that any tick was given
    ticks: int = 0
    unrecorded: int = 0  # further ticks, which cannot be redone for want of arrays that were left out
    disagreements: int = 0
    largest_difference: float = 0.0  # between probabilities
    first_disagreement: str | None = None

    @property
    def passed(self) -> bool:
        return self.disagreements == 0

    def require(self) -> None:
        """Raise CheckError unless the check has passed."""
        if not self.passed:
            raise CheckError(
                f"The replay differs from the recording on {self.disagreements} of {self.ticks} ticks, "
                f"first {self.first_disagreement}."
            )

    def add(self, recorded: Prediction, replayed: Prediction, tolerance: float) -> None:
        if State.UNRECORDED.word in replayed.absent.values():
            self.unrecorded += 1
            return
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
    bundle = as_bundle(bundle)
    recording = Drive(drive, bundle.rig).recording
    if recording is None or (facts := recording.header.model) is None:
        raise InputError(f"{drive} holds no predictions to compare with: only `limphome run` records them.")
    if facts.graphs_hash != bundle.graphs_hash or bundle.rig.model_difference(recording.rig):
        raise InputError(f"{drive} was recorded with another model than {bundle.folder}.")
    core = Core(recording.rig)
    with open_backend(bundle, backend) as runner:
        check, ran_on = ReplayCheck(), facts.backend_description
        predictor = Predictor(recording.rig, runner, facts.calibration)
        for block, stretch in recording.stretches(block_ns(recording.rig)):
            recorded, replayed = stretch.predictions(), predictor.predict(core.step(block))
            if len(recorded) != len(replayed):
                raise InputError(f"The recording {drive} is damaged: a tick has no prediction.")
            takeovers = {event.t_ns: event.name for event in stretch.events() if event.kind == "backend"}
            for t_ns, before, now in zip(block.ticks_ns.tolist(), recorded, replayed, strict=True):
                ran_on = takeovers.get(t_ns, ran_on)
                same = ran_on == runner.description
                check.add(before, now, SAME_BACKEND_TOLERANCE if same else TOLERANCES[bundle.manifest.precision])
    if not check.ticks:
        raise InputError(
            f"{drive} holds no tick to compare with{' whose arrays were recorded' * bool(check.unrecorded)}."
        )
    return check
