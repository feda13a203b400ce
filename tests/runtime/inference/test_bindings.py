"""The TensorRT double against NVIDIA's real bindings, from JetPack 6.1's to the newest.

Our code runs over the double, which has no other names than these. So if they are all real, ours
are too. The bindings import once placeholder libraries define the C symbols that they link to.
"""

import enum
import inspect
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from support.nvidia import Gpu

ROOT = Path(__file__).parents[3]
BINDINGS = ["12/10.3.0", "13/10.13.3.9", "13/10.16.1.11", "13/11.4.0.106", "12/11.5.0.63"]
PYTHON = ROOT / "build/python3.10/bin/python"  # TensorRT 10 has no bindings for the newest Python
SYMBOLS = """
    createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
    createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry
    getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins
"""
DESCRIBE = """
import json, tensorrt_bindings as trt
def describe(member):
    if isinstance(member, property):
        return {"settable": member.fset is not None}
    if callable(member):
        return {"doc": member.__doc__}
    return {"value": getattr(member, "value", None)}
def public(kind):
    return [key for key in dir(kind) if key == "__init__" or key[0] != "_"]
print(json.dumps({
    name: {key: describe(getattr(kind, key)) for key in public(kind)}
    for name, kind in vars(trt).items() if isinstance(kind, type)
}))
"""


@pytest.fixture(scope="module", params=BINDINGS)
def real(request, need, tmp_path_factory):
    wheel, libraries = ROOT / "build/bindings" / request.param, tmp_path_factory.mktemp("libraries")
    need(wheel.is_dir(), f"{wheel}, which `make test-bindings` fetches on x86-64")
    source = "".join(f"void {symbol}(void) {{}}\n" for symbol in SYMBOLS.split())
    for name in ("nvinfer", "nvonnxparser", "nvinfer_plugin"):
        library = libraries / f"lib{name}.so.{wheel.name.partition('.')[0]}"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library],
            input=source,
            text=True,
            check=True,
        )
    environment = {**os.environ, "LD_LIBRARY_PATH": str(libraries), "PYTHONPATH": str(wheel)}
    return wheel.name, json.loads(
        subprocess.check_output([PYTHON, "-c", DESCRIBE], env=environment)
    )


def overloads(name, doc):
    """Yield each real signature's parameters, as (name, has a default)."""
    for parameters in re.findall(rf"^(?:\d+\. )?{name}\((self: .*)\) -> ", doc, re.MULTILINE):
        bare = re.sub(r"<.*?>|\[.*?\]", "", parameters)
        yield [(each.partition(":")[0], "=" in each) for each in bare.split(", ")]


def mismatches(double, real):
    for kind_name, kind in vars(double).items():
        if not isinstance(kind, type) or kind_name.startswith("_"):
            continue
        members = kind.__members__ if issubclass(kind, enum.Enum) else vars(kind)
        for name, member in members.items():
            if name.startswith("_") and name != "__init__":
                continue
            found = real.get(kind_name, {}).get(name)
            if found is None or (isinstance(member, enum.IntEnum) and found["value"] != member):
                yield f"{kind_name}.{name}"
            elif inspect.isfunction(member):
                ours = [
                    (parameter.name, parameter.default is not parameter.empty)
                    for parameter in inspect.signature(member).parameters.values()
                ]
                if not any(
                    [each[0] for each in theirs] == [each[0] for each in ours]
                    and all(their[1] or not our[1] for their, our in zip(theirs, ours, strict=True))
                    for theirs in overloads(name, found.get("doc") or "")
                ):
                    yield f"{kind_name}.{name}()"
            elif "doc" in found:
                yield f"{kind_name}.{name} is a method"


@pytest.mark.bindings
def test_every_name_and_signature_of_the_double_is_real(real):
    version, described = real
    assert list(mismatches(Gpu(version).modules["tensorrt"], described)) == []
    assert described["IBuilderConfig"]["max_aux_streams"]["settable"]


@pytest.mark.bindings
def test_a_wrong_name_number_or_signature_would_be_found(real):
    version, described = real
    double = Gpu("11.4" if version.startswith("10.") else "10.3").modules["tensorrt"]
    double.IExecutionContext.execute_async_v2 = lambda self, bindings, stream_handle: True
    double.IExecutionContext.set_device_memory = lambda self, memory: None
    assert set(mismatches(double, described)) == {
        "NetworkDefinitionCreationFlag.STRONGLY_TYPED",
        "IExecutionContext.execute_async_v2",
        "IExecutionContext.set_device_memory()",
    }


def test_the_source_names_nothing_that_the_double_lacks():
    """This covers the lines that no test reaches."""
    double = Gpu().modules["tensorrt"]
    known = {
        *vars(double),
        *(name for kind in vars(double).values() if isinstance(kind, type) for name in dir(kind)),
    }
    sources = [
        *(ROOT / "runtime/inference/backends").rglob("*.py"),
        ROOT / "tools/device/plain_loop.py",
    ]
    holders = "trt|builder|network|parser|config|timings|gpu\\.runtime|engine|context"
    used = {
        name
        for path in sources
        for name in re.findall(rf"(?:\b|_)(?<!\.)(?:{holders})\.(\w+)", path.read_text())
    }
    assert len(used) > 20
    assert used - known == {"cache"}  # a file's suffix
