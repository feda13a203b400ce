import numpy as np
import pytest

from limphome.runtime import load_dataset, load_rig
from limphome.runtime.drives.drive import Drive
from limphome.runtime.inference.fingerprints import Fingerprinter


def test_a_drive_that_lacks_a_sensor_is_still_of_use(material, copy):
    partial = copy(material.held_out[0])
    (partial / "imu.csv").unlink()
    dataset = load_dataset(material.rig, [partial, *material.training[:3]])
    assert (~dataset.present[:, 0]).sum() > 390
    assert all(np.isfinite(each).all() for each in dataset.inputs(slice(None)))


def test_past_its_memory_a_dataset_is_an_even_sample_of_every_group_and_class(material):
    whole, small = (
        load_dataset(material.rig, material.training, max_mb=limit) for limit in (256, 0.2)
    )
    assert (
        sum(window.rows.nbytes for window in small.windows)
        < 0.2 * 2**20
        < whole.windows[0].rows.nbytes
    )
    kinds = [np.bincount(each.groups * 4 + each.labels) for each in (whole, small)]
    assert (np.ceil(kinds[0] / 32) == kinds[1]).all()
    real = {
        (*kind, window.tobytes())
        for *kind, window in zip(
            whole.groups, whole.labels, whole.take(slice(None))[1], strict=True
        )
    }
    assert {
        (*kind, w.tobytes())
        for *kind, w in zip(small.groups, small.labels, small.take(slice(None))[1], strict=True)
    } < real


def original_of(folder, rig, known):
    fingerprinter = Fingerprinter(rig, known)
    for step in Drive(folder, rig).steps()[1]:
        fingerprinter.add(step)
    return fingerprinter.original() and fingerprinter.original().name


@pytest.mark.parametrize("keep", [slice(None), slice(1000, 1900)])
def test_a_drive_is_known_again_when_it_is_cut_saved_otherwise_and_put_on_another_clock(
    material, tmp_path, keep
):
    rows = np.loadtxt(material.training[2] / "imu.csv", delimiter=",", skiprows=1)[keep] + [
        500,
        0,
        0,
        0,
        0,
        0,
        0,
    ]
    np.savetxt(
        tmp_path / "IMU.tsv.gz",
        rows,
        delimiter="\t",
        header="time\twx\twy\twz\tax\tay\taz",
        comments="",
    )
    rig, known = load_rig(material.rig), load_dataset(material.rig, material.training).drives
    assert original_of(tmp_path, rig, known) == "sim-02"
    assert original_of(material.held_out[0], rig, known) is None


def test_drives_are_not_taken_for_one_because_they_stood_still_or_followed_one_script(
    material, copy
):
    first, second = map(copy, material.training[:2])
    (second / "chassis.csv").write_bytes((first / "chassis.csv").read_bytes())
    for drive in (first, second):
        lines = (drive / "imu.csv").read_text().splitlines()
        parked = [line.partition(",")[0] + ",0,0,0,0,0,9.81" for line in lines[1:2000]]
        (drive / "imu.csv").write_text("\n".join([lines[0], *parked, *lines[2000:]]))
    assert load_dataset(material.rig, [first, second]).groups_used() == ["sim-00", "sim-01"]
