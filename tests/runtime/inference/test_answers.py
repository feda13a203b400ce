import copy
import pickle

import numpy as np
import pytest

from limphome.runtime import Prediction
from limphome.runtime.inference.kinds.tensors import TensorAnswerer, TensorFits
from limphome.runtime.inference.prediction import NumberAnswer, TensorAnswer
from limphome.runtime.rig.targets import TensorTarget
from limphome.tools.cli.summaries import timeline


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda answer: pickle.loads(pickle.dumps(answer))]
)
def test_a_tensor_keeps_its_value_when_it_is_copied(duplicate):
    assert duplicate(TensorAnswer().holding(np.float32([1, 2]))).value.tolist() == [1, 2]
    assert duplicate(TensorAnswer("no_sensors")) == TensorAnswer("no_sensors")


def test_a_tipped_pixel_is_excused_between_back_ends_and_a_lost_object_is_not():
    target = TensorTarget(name="mask", shape=(200, 200), bytes_per_minute=0)
    answerer = TensorAnswerer(target, "a", TensorFits(), 0.9)
    mask = np.zeros(target.shape, np.float32)
    mask[:20, :20] = 1
    tipped = mask.copy()
    tipped[20, :8] = 1
    assert [answerer.output_error(found, mask) for found in (tipped, 0 * mask)] == [0, 1]
    answers = [TensorAnswer().holding(value) for value in (mask, tipped)]
    assert [answerer.difference(*answers, same_backend=same) for same in (False, True)] == [0, 1]


@pytest.mark.parametrize(
    ("value", "margin", "text"),
    [
        (48.123456, 3.7e-5, "48.123456 +/- 3.7e-05"),
        (5000123.4, 12, "5000123.4 +/- 12"),
        (0.0123, 0.5, "0.012 +/- 0.5"),
        (0, 0, "0 +/- 0"),
    ],
)
def test_a_number_is_shown_as_finely_as_its_interval(value, margin, text):
    assert NumberAnswer(value, value - margin, value + margin).text() == text


def test_a_replays_summary_counts_the_ticks_with_no_answer():
    answers = [NumberAnswer(1, 0, 2), NumberAnswer(no_answer="non_finite_output")] * 2
    ticks = [Prediction(t, ["a"], {}, targets={"x": own}) for t, own in enumerate(answers)]
    (line,) = timeline(ticks)
    assert line.endswith("a: x from 1 to 1, +/- 1 on average, and no answer at 2 ticks")
