"""A detector-shaped ONNX file with random weights, as another exporter might leave it.

It has opset 13, a batch fixed at one, external weights, a uint8 input, and its rows before its
signals.
"""

import numpy as np
import onnx
from onnx import numpy_helper

GRAPH = """
<ir_version: 7, opset_import: ["": 13]>
detector (uint8[1,3,48,64] images, float[1,8,2] radar) => (float[1,20,6] output0, float[1,192] all)
{
    bytes = Cast<to = 1>(images)
    full = Constant<value_float = 255.0>()
    pixels = Div(bytes, full)
    wide = Conv<strides = [4, 4]>(pixels, stem)
    active = Relu(wide)
    deep = Conv<pads = [1, 1, 1, 1]>(active, body)
    flat = Flatten(radar)
    shift = MatMul(flat, lift)
    spread = Reshape(shift, channels)
    fused = Add(deep, spread)
    raw = Conv(fused, head)
    cells = Reshape(raw, grid)
    turned = Transpose<perm = [0, 2, 1]>(cells)
    boxes = Sigmoid(turned)
    all = Gather<axis = 2>(boxes, four)
    scores, best = TopK(all, twenty)
    chosen = Squeeze(best, zero)
    output0 = Gather<axis = 1>(boxes, chosen)
}
"""
WEIGHTS = {"stem": (16, 3, 4, 4), "body": (16, 16, 3, 3), "lift": (16, 16), "head": (6, 16, 1, 1)}
SIZES = {"channels": [1, 16, 1, 1], "grid": [1, 6, 192], "four": 4, "twenty": [20], "zero": [0]}


def write_detector(path):
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(GRAPH.replace("radar", '"input.1"'))
    constants = {name: rng.normal(0, 0.1, shape).astype("f") for name, shape in WEIGHTS.items()}
    constants |= {name: np.array(sizes, np.int64) for name, sizes in SIZES.items()}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()
    )
    onnx.save(model, path, save_as_external_data=True, location="detector.data")


def write_drive(folder):
    """Write three seconds of noise, and return the camera's frames and the radar's rows."""
    rng = np.random.default_rng(list(folder.name.encode()))
    frames = rng.integers(256, size=(31, 3, 48, 64), dtype=np.uint8)
    radar = rng.normal(size=(61, 2)).round(3).astype(np.float32)
    folder.mkdir(parents=True)
    np.savez(folder / "camera.npz", time=np.arange(31) / 10, values=frames)
    rows = np.column_stack([np.arange(61) / 20, radar])
    np.savetxt(folder / "radar.csv", rows, "%.3f", ",", header="time,range,closing", comments="")
    return frames, radar
