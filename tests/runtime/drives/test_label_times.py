"""Labels in another unit than seconds are refused, and those that only outlast their drive get a
warning.
"""

import pytest

from limphome.calibration import audit, calibrate
from limphome.runtime import InputError, label, load_dataset
from support.commands import contents


def relabel(drive, factor, header="start,end,label"):
    path = drive / "labels.csv"
    rows = [line.split(",")[:3] for line in path.read_text().splitlines()[1:]]
    path.write_text(
        "\n".join(
            [
                header,
                *(f"{float(a) * factor:f},{float(b) * factor:f},{name}" for a, b, name in rows),
            ]
        )
    )


@pytest.mark.parametrize(("unit", "factor"), [("ms", 1e3), ("us", 1e6), ("ns", 1e9)])
def test_labels_in_a_smaller_unit_are_refused_until_the_header_names_it(
    material, copy, unit, factor
):
    drive = copy(material.held_out[0])
    expected = load_dataset(material.rig, [drive]).labels.tolist()
    relabel(drive, factor)
    with pytest.raises(InputError, match=rf"would fit as {unit}\.|Give the unit in the header"):
        load_dataset(material.rig, [drive])
    relabel(drive, 1, f"start ({unit}),end ({unit}),label")
    assert load_dataset(material.rig, [drive]).labels.tolist() == expected


def test_no_fit_or_audit_is_made_from_them(masked_bundle, material, copy):
    bundle, drives = copy(masked_bundle), list(map(copy, material.held_out))
    before = contents(bundle)
    relabel(drives[1], 1000)
    with pytest.raises(InputError, match="They would fit as ms"):
        calibrate(bundle, drives)
    assert contents(bundle) == before
    assert "They would fit as ms" in audit(bundle, drives, sweep_windows=0).failed[str(drives[1])]
    with pytest.raises(InputError, match="so 0 to 20000 looks like ms"):
        label(drives[0], "sand", start=0, end=20_000, rig=material.rig)


@pytest.mark.parametrize(("end_s", "warned"), [(40.5, False), (60, True), (1800, True)])
def test_labels_that_outlast_the_drive_are_used_as_far_as_it_goes(
    material, copy, caplog, end_s, warned
):
    drive = copy(material.held_out[0])
    (drive / "labels.csv").write_text(f"start,end,label\n0,20,sand\n20,{end_s},mud\n")
    assert 390 < len(load_dataset(material.rig, [drive])) <= 400
    assert ("Was the drive cut short?" in caplog.text) == warned
