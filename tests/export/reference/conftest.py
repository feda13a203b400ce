import numpy as np
import pytest

from limphome.runtime import Dataset
from limphome.runtime.core.windows import Windows
from support.rigs import make_rig


@pytest.fixture
def dataset_of():
    def make(targets, truth, groups=2, **windows):
        """Each sensor's windows are [examples] for one row, or [examples, rows]."""
        count = len(next(iter(windows.values())))
        arrays = {name: np.float32(rows).reshape(count, 1, -1) for name, rows in windows.items()}
        sensors = {
            name: {"link": "port", "rate_hz": rows.shape[2], "signals": [name]}
            for name, rows in arrays.items()
        }
        task = {"window_s": 1, "tick_hz": 10}
        return Dataset(
            make_rig(sensors, fields=list(sensors), task=task, targets=targets),
            list(map(Windows.of, arrays.values())),
            np.ones((count, len(sensors)), bool),
            {name: np.array(values, float) for name, values in truth.items()},
            np.arange(count) * groups // count,
            list(map(str, range(groups))),
        )

    return make
