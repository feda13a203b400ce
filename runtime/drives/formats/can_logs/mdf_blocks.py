"""The blocks of an MDF 4 file, and the data in them, as far as the file is whole.

asammdf refuses a file that has been cut, so it is only asked to convert numbers and to unpack.
"""

import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

CHUNK_BYTES = 4 * 2**20

# Signature, version, and what finalising has yet to update.
IDENTIFICATION = struct.Struct("<8s20xH30xH2x")
BLOCK_HEADER = struct.Struct("<2s2s4xQQ")  # "##", kind, length, number of links
# Method, columns if transposed, length unpacked, length packed.
ZIPPED_HEADER = struct.Struct("<2xBxIQQ")

UNFINISHED_LENGTH = 0x04  # that of each data group's last block
UNFINISHED_LIST = 0x10  # each data group's last list of blocks
UNFINISHED_OFFSETS = 0x40  # those of samples whose length varies
DEFLATE = 0


@dataclass(frozen=True)
class Block:
    kind: bytes
    address: int
    links: tuple[int, ...]  # the addresses of other blocks, or 0
    start: int  # of what follows the links
    end: int


class Blocks:
    """Raises ValueError for a file that is not MDF 4.

    `damaged` tells whether anything has been found missing.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.damaged = False
        self._file = file
        self._size = file.seek(0, io.SEEK_END)
        identification = self._read(0, IDENTIFICATION.size).ljust(IDENTIFICATION.size)
        signature, version, self.unfinished = IDENTIFICATION.unpack(identification)
        if self._size < IDENTIFICATION.size:
            raise ValueError("it has been cut short inside its header")
        if signature.strip() not in (b"MDF", b"UnFinMF") or version < 400:
            raise ValueError("it does not begin as MDF 4 does")
        self._blocks: dict[int, Block] = {}
        self._find_all()
        if IDENTIFICATION.size not in self._blocks:
            raise ValueError("it has been cut short inside its header")
        self.header = self._blocks[IDENTIFICATION.size]

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)

    def _find_all(self) -> None:
        waiting = [IDENTIFICATION.size]
        while waiting:
            address = waiting.pop()
            if not address or address in self._blocks:
                continue
            block = self._parse(address)
            self.damaged |= block is None or block.end > self._size
            if block:
                self._blocks[address] = block
                waiting += block.links

    def _parse(self, address: int) -> Block | None:
        """Return None for a block that is lost.

        Only one that holds data is of use without its end.
        """
        links_start = address + BLOCK_HEADER.size
        if links_start > self._size:
            return None
        marker, kind, length, link_count = BLOCK_HEADER.unpack(self._read(address, links_start))
        start = links_start + 8 * link_count
        end = max(start, address + length)
        needed_end = start if kind in (b"DT", b"SD", b"DV", b"DZ") else end
        if marker != b"##" or needed_end > self._size:
            return None
        links = struct.unpack(f"<{link_count}Q", self._read(links_start, start))
        return Block(kind, address, links, start, end)

    def at(self, address: int) -> Block | None:
        return self._blocks.get(address)

    def are_whole(self, *addresses: int) -> bool:
        return all(address in self._blocks for address in addresses if address)

    def chain(self, address: int) -> list[Block]:
        """Return the blocks of a list, in which each one's first link leads to the next."""
        found: dict[int, Block] = {}
        while address in self._blocks and address not in found:
            found[address] = self._blocks[address]
            address = found[address].links[0]
        return list(found.values())

    def fields(self, block: Block, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._read(block.start, block.start + struct.calcsize(layout)))

    def text(self, address: int) -> str:
        block = self.at(address)
        return (
            self._read(block.start, block.end).partition(b"\0")[0].decode(errors="replace")
            if block
            else ""
        )

    def conversion(self, address: int) -> Any:
        from asammdf.blocks.v4_blocks import ChannelConversion

        return ChannelConversion(
            address=address, stream=self._file, mapped=False, file_limit=self._size
        )

    def data(self, address: int) -> Iterator[bytes]:
        """Yield the contents of a data block, or a list of them, up to the first missing byte."""
        addresses = self._listed(address)
        for listed in addresses:
            block = self.at(listed) or self._parse(listed)
            if block is None:
                return
            if block.kind == b"DZ":
                chunk, whole = self._unzipped(block)
                yield chunk
            else:
                end = block.end
                if (
                    block.kind == b"DT"
                    and self.unfinished & UNFINISHED_LENGTH
                    and listed == addresses[-1]
                ):
                    end = min(
                        (other for other in self._blocks if other > listed), default=self._size
                    )
                whole = end <= self._size
                for start in range(block.start, min(end, self._size), CHUNK_BYTES):
                    yield self._read(start, min(start + CHUNK_BYTES, end))
            if not whole:
                self.damaged = True
                return

    def _listed(self, address: int) -> list[int]:
        block = self.at(address)
        if block and block.kind == b"HL":
            block = self.at(block.links[0])
        if block is None:
            return []
        if block.kind not in (b"DL", b"LD"):
            return [block.address]
        lists = self.chain(block.address)
        addresses: list[int] = []
        for data_list in lists:
            _, count = self.fields(data_list, "<II")
            addresses += filter(None, data_list.links[1 : 1 + count])
        if self.unfinished & UNFINISHED_LIST:
            addresses += self._unlisted_after(
                self._blocks.get(max(addresses, default=0), lists[-1])
            )
        return addresses

    def _unlisted_after(self, block: Block) -> Iterator[int]:
        """Yield the data blocks that a logger wrote last, and stopped before it listed them."""
        following = self._parse(block.end + -block.end % 8)
        while (
            following and following.kind in (b"DT", b"DZ") and following.address not in self._blocks
        ):
            yield following.address
            following = self._parse(following.end + -following.end % 8)

    def _unzipped(self, block: Block) -> tuple[bytes, bool]:
        """Return a block's data, and whether that is all of it."""
        from asammdf.blocks.utils import DECOMPRESS_FUNC_MAP
        from asammdf.blocks.v4_constants import DZ_FLAG_TO_TYPE

        start = block.start + ZIPPED_HEADER.size
        if start > self._size:
            return b"", False
        method, columns, _, packed_length = self.fields(block, ZIPPED_HEADER.format)
        unpack = DECOMPRESS_FUNC_MAP[DZ_FLAG_TO_TYPE[method]]
        packed = self._read(start, min(start + packed_length, self._size))
        try:
            if len(packed) < packed_length:  # a part of a transposed block holds no whole record
                return zlib.decompressobj().decompress(packed) if method == DEFLATE else b"", False
            data = unpack(packed)
        except Exception:  # each method's library has errors of its own
            return b"", False
        if method % 2:
            length = len(data) // columns * columns
            data = (
                np.frombuffer(data, np.uint8, length).reshape(columns, -1).T.tobytes()
                + data[length:]
            )
        return data, True
