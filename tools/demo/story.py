"""The whole story with no hardware: train, export, lose sensors live, replay and audit."""

import itertools
from pathlib import Path

from limphome.calibration import audit, report_html
from limphome.calibration.auditing.report.render import report_text
from limphome.runtime import InputError, Rig, check_replay, inspect
from limphome.runtime.common.files import require_unused
from limphome.runtime.common.types import PathLike
from limphome.runtime.drives.drive import Drive
from limphome.tools.cli import summaries
from limphome.tools.demo.borealtc import copy_runs, find_runs
from limphome.tools.demo.material import Material
from limphome.tools.demo.simulated import simulate
from limphome.tools.demo.trial import TRIAL_S, review_trial, run_trial

DEFAULT_FOLDER = "limphome-demo"


def run_demo(
    out: PathLike | None = None, *, borealtc: PathLike | None = None, backend: str = "auto"
) -> Path:
    """Tell the story on standard output, and return the folder with all that it made."""
    folder = _free_folder() if out is None else require_unused(out)
    runs = None if borealtc is None else find_runs(Path(borealtc))
    # Slow, so only once the arguments are known to be good.
    from limphome.export import export, train

    folder.mkdir(parents=True, exist_ok=True)
    material = simulate(folder) if runs is None else copy_runs(runs, folder)
    _heading(f"1. Train on {material.description}, of which {len(material.held_out)} are held out")
    checkpoint = folder / "checkpoint.safetensors"
    print(summaries.calibration(train(material.rig, material.training, checkpoint)))

    _heading("2. Export")
    bundle = export(checkpoint, folder / "bundle")
    print(summaries.paths(bundle))

    _heading("3. Run live, while sensors fail and return")
    played = _long_enough(material, bundle.rig)
    trial = folder / "trial"
    review_trial(bundle, trial, run_trial(bundle, Drive(played, bundle.rig), trial, backend))

    _heading("4. Replay the recording")
    check = check_replay(bundle, trial, backend=backend)
    check.require()
    print(summaries.replay_check(check))

    _heading("5. Audit the trial and the other held-out drives")
    found = audit(
        bundle, [trial, *(drive for drive in material.held_out if drive != played)], backend=backend
    )
    (folder / "report.html").write_text(report_html(found), "utf-8")
    print(report_text(found))
    print(f"\nThe page is {folder / 'report.html'}.")
    return folder


def _heading(text: str) -> None:
    print(f"\n{text}\n{'-' * len(text)}", flush=True)


def _free_folder() -> Path:
    names = itertools.chain(
        [DEFAULT_FOLDER], (f"{DEFAULT_FOLDER}-{number}" for number in itertools.count(2))
    )
    return next(Path(name) for name in names if not Path(name).exists())


def _long_enough(material: Material, rig: Rig) -> Path:
    for drive in material.held_out:
        if inspect(rig, drive).duration_s > TRIAL_S + 2:
            return drive
    raise InputError(f"No held-out drive lasts the {TRIAL_S + 2} s that the live run takes.")
