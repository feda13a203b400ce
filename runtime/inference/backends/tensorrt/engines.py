"""Building a bundle's TensorRT engines for this machine, and keeping them."""

import logging
import platform
import re
from pathlib import Path
from typing import Any

import msgspec

from limphome.runtime.common.files import json_file, utf8_name, write_whole
from limphome.runtime.common.terminal import progress_bar
from limphome.runtime.common.versions import sha256
from limphome.runtime.errors import CheckError
from limphome.runtime.inference.backends.tensorrt import discovery
from limphome.runtime.inference.bundle import Bundle, ModelPath

log = logging.getLogger(__name__)

WORKSPACE_BYTES = 1 << 30
FACTS_FILE = "built-for.json"
TIMINGS_FILE = "timings.cache"
MAPPED_FILE = "use-mapped-memory"


def _write_sealed(path: Path, content: bytes) -> None:
    write_whole(path, content)
    write_whole(path.with_suffix(".sha256"), sha256(content).encode())


def _read_sealed(path: Path) -> bytes | None:
    """Return the file if it is as it was written. TensorRT may crash on one that is not."""
    try:
        content = path.read_bytes()
        return (
            content
            if sha256(content).encode() == path.with_suffix(".sha256").read_bytes()
            else None
        )
    except OSError:
        return None


class Engines:
    """The engines of one bundle for one GPU and TensorRT version, kept inside the bundle."""

    def __init__(self, bundle: Bundle, trt: Any, device: Any | None) -> None:
        self._bundle = bundle
        self._trt = trt
        gpu = (
            "no GPU"
            if device is None
            else "{} sm{}{}".format(device.name(), *device.compute_capability())
        )
        self._facts = {
            "GPU": f"{gpu} {platform.machine()}",
            "compiler": discovery.title_of(trt),
            "precision": bundle.manifest.precision,
            "graphs": bundle.graphs_hash[:12],
        }
        fingerprint = re.sub(r"[^\w.]+", "-", " ".join(self._facts.values()).lower())
        self._folder = bundle.folder / "engines" / fingerprint

    def file_of(self, path: ModelPath) -> Path:
        return self._folder / f"{Path(path.graph).stem}.plan"

    @property
    def prefers_mapped(self) -> bool:
        """Whether `limphome selftest` measured mapped memory as the faster on this GPU."""
        return (self._folder / MAPPED_FILE).exists()

    def prefer_mapped(self, mapped: bool) -> None:
        if mapped:
            (self._folder / MAPPED_FILE).touch()
        else:
            (self._folder / MAPPED_FILE).unlink(missing_ok=True)

    def plans(self) -> dict[str, bytes]:
        """Return each graph's engine, after building those that are missing or damaged."""
        paths = self._bundle.paths.values()
        plans = {path.graph: plan for path in paths if (plan := _read_sealed(self.file_of(path)))}
        lacking = [path for path in paths if path.graph not in plans]
        if lacking:
            log.info("Building engines with %s: %s.", self._facts["compiler"], self._why(lacking))
            for path in progress_bar("Building", "engine", lacking):
                plans[path.graph] = self.build(path)
        return plans

    def _why(self, lacking: list[ModelPath]) -> str:
        if self._folder.exists():
            files = map(self.file_of, lacking)
            return ", ".join(
                f"{file.name} is {'damaged' if file.exists() else 'missing'}" for file in files
            )
        for file in sorted(
            self._folder.parent.glob(f"*/{FACTS_FILE}"), key=lambda file: -file.stat().st_mtime
        ):
            try:
                old = msgspec.json.decode(file.read_bytes(), type=dict[str, str])
            except msgspec.DecodeError:
                continue
            changes = [
                f"{key} was {old.get(key)} and is {now}"
                for key, now in self._facts.items()
                if old.get(key) != now
            ]
            return f"those in the bundle are stale ({'; '.join(changes)})"
        return "the bundle has none yet"

    def build(self, path: ModelPath) -> bytes:
        trt = self._trt
        graph = self._bundle.folder / path.graph
        logger = discovery.logger_of(trt)
        builder = discovery.new_builder(trt)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger)
        with utf8_name(graph) as file:
            parsed = parser.parse_from_file(file)
        # The parser also "succeeds" on a file that holds no graph.
        if not parsed or not network.num_layers:
            problems = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
            raise CheckError(
                f"{discovery.title_of(trt)} cannot read {graph}: {problems or 'it has no layers'}"
            )
        config = builder.create_builder_config()
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, WORKSPACE_BYTES)
        config.clear_flag(trt.BuilderFlag.TF32)  # on by default, with a 10-bit mantissa
        config.max_aux_streams = 0
        timings = None if discovery.is_rtx(trt) else self._attach_timings(config)
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise CheckError(f"{discovery.title_of(trt)} could not build an engine from {graph}.")
        write_whole(self._folder / FACTS_FILE, json_file(self._facts))
        _write_sealed(self.file_of(path), bytes(plan))
        if timings is not None:
            _write_sealed(self._folder / TIMINGS_FILE, bytes(timings.serialize()))
        return bytes(plan)

    def _attach_timings(self, config: Any) -> Any | None:
        """Subsets share most of their layers, so each engine's timings save the next one's."""
        for content in (_read_sealed(self._folder / TIMINGS_FILE) or b"", b""):
            timings = config.create_timing_cache(content)
            if timings is not None and config.set_timing_cache(timings, False):
                return timings
        return None
