import sys
from types import SimpleNamespace

import pytest

from limphome.runtime import load_dataset
from support.planted import Bayes, write_drives, write_rig


@pytest.fixture(scope="package")
def planted(tmp_path_factory):
    """A sound bundle and new drives for it, and a way to export other models for the same rig."""
    from limphome.export import export_model

    folder = tmp_path_factory.mktemp("planted")
    rig, training, calibration = (
        write_rig(folder),
        write_drives(folder, 0, 2),
        write_drives(folder, 1),
    )

    def export(model, name, rig=rig):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "tensorrt_rtx", None)
            trained = load_dataset(rig, training)
            return export_model(
                model, rig, calibration, folder / name, training_groups=trained, layout="masked"
            ).folder

    sound, drives = export(Bayes(), "sound"), write_drives(folder, 2)
    return SimpleNamespace(
        rig=rig,
        training=training,
        calibration=calibration,
        drives=drives,
        sound=sound,
        export=export,
    )
