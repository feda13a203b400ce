import pytest
import tomli
import tomli_w

from limphome.runtime import InputError, load_rig
from support.tank import write_rig


def edited(tmp_path, change):
    document = tomli.loads(write_rig(tmp_path / "rig.toml").read_text())
    change(document)
    (tmp_path / "edited.toml").write_text(tomli_w.dumps(document))
    return load_rig(tmp_path / "edited.toml")


def test_classes_under_task_are_one_more_target_and_come_first(tmp_path):
    rig = edited(tmp_path, lambda rig: rig["task"].update(classes=["p", "q"]))
    assert [(target.name, target.kind) for target in rig.targets] == [
        ("class", "class"),
        ("level", "number"),
        ("side", "class"),
        ("box", "tensor"),
    ]
    assert rig.classes == ("p", "q")


def add(name, **table):
    return lambda rig: rig["targets"].update({name: table})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rig: rig.pop("targets"), r"task\.classes: this key is missing, and there is no"),
        (add("x", kind="numbre"), r"targets\.x\.kind: .* Did you mean 'number'"),
        (add("x", unit="m"), r"targets\.x\.kind: this key is missing"),
        (add("x", kind="number", max_error=-1), r"targets\.x\.max_error: expected a number"),
        (add("x", kind="number", classes=["a", "b"]), r"targets\.x\.classes: unknown key"),
        (add("x", kind="class", classes=["a"]), "at least two classes"),
        (add("x", kind="tensor"), r"targets\.x\.shape: give the tensor's sizes"),
        (add("x", kind="tensor", shape=[2000, 2000]), "at most 2,000,000 values"),
        (add("LEVEL", kind="number"), "differs from this only in letter case"),
        (add("Time", kind="number"), "column of times has this name"),
        (add("a b", kind="number"), "a name may hold"),
        (
            add("x", kind="number", reference={"link": "dip", "signal": "dipp"}),
            r"targets\.x\.reference\.signal: .* Did you mean 'dip'",
        ),
        (lambda rig: rig["task"].update(accuracy_floor=0.5), "belongs to task.classes"),
        (lambda rig: rig["targets"].update({f"n{n}": {"kind": "number"} for n in range(14)}), "16"),
    ],
)
def test_a_wrong_target_is_refused_with_its_key(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        edited(tmp_path, change)


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"level": {"max_error": 1}, "box": {"record_mb_per_minute": 1}}, None),
        ({"level": {"unit": "m"}}, "targets.level is a number in m, and the model was made for"),
        ({"box": {"shape": [3, 2]}}, "targets.box is a tensor of shape [3, 2]"),
        ({"side": None}, "targets is ['box', 'level']"),
    ],
)
def test_a_model_fits_a_rig_whose_targets_differ_only_in_their_limits(
    tmp_path, changes, difference
):
    rig = load_rig(write_rig(tmp_path / "rig.toml"))
    found = rig.model_difference(load_rig(write_rig(tmp_path / "other.toml", **changes)))
    assert found is None if difference is None else found.startswith(difference)
