"""Made-up CAN traffic, written in each format that Limphome reads."""

import random
import struct
import zlib

import can

from limphome.runtime.blocks import EXTENDED_FLAG, FRAME_LENGTHS, ID_MASK, REMOTE_FLAG, Packets
from limphome.runtime.drives.formats.can_logs.readers import reader_for

START_S = 1_700_000_000
LENGTHS = {
    0x0AA: 4,
    0x100: 8,
    0x101: 0,
    EXTENDED_FLAG | 0x12: 3,
    EXTENDED_FLAG | 0x18FEF100: 8,
    0x200: 12,
}


def traffic(count, *, remote=True):
    """Return (time in ns, ID, payload) for frames 10 ms apart, each ID with a length of its own."""
    rng = random.Random(count)
    lengths = list(LENGTHS.items()) + [(REMOTE_FLAG | 0x0AA, 0)] * remote
    frames = []
    for number in range(count):
        frame_id, length = lengths[number % len(lengths)]
        frames.append((START_S * 10**9 + number * 10**7, frame_id, rng.randbytes(length)))
    return frames


def frames_of(path):
    return Packets.join([frames.packets() for frames in reader_for(path)(path, None)]).each()


def by_python_can(path, frames, **options):
    with can.Logger(path, **options) as writer:
        for t_ns, frame_id, data in frames:
            writer(
                can.Message(
                    timestamp=t_ns / 1e9,
                    arbitration_id=frame_id & ID_MASK,
                    is_extended_id=bool(frame_id & EXTENDED_FLAG),
                    is_remote_frame=bool(frame_id & REMOTE_FLAG),
                    is_fd=len(data) > 8,
                    data=data,
                    channel=0,
                )
            )
    return path.read_bytes()


def _lines(header, line, frames):
    """Return the header, and what `line` makes of each frame."""
    lines = [header] if header else []
    for number, (t_ns, frame_id, data) in enumerate(frames, 1):
        extended = bool(frame_id & EXTENDED_FLAG)
        lines.append(
            line(
                number,
                t_ns // 1000,
                frame_id & ID_MASK,
                extended,
                bool(frame_id & REMOTE_FLAG),
                data,
            )
        )
    return "".join(f"{text}\n" for text in lines).encode()


def candump(frames):
    def line(number, t_us, frame_id, extended, remote, data):
        payload = "R" if remote else "#1" * (len(data) > 8) + data.hex().upper()
        return f"({t_us / 1e6:.6f}) can0 {frame_id:0{8 if extended else 3}X}#{payload}"

    return _lines("", line, frames)


def screen(frames):
    def line(number, t_us, frame_id, extended, remote, data):
        payload = "remote request" if remote else data.hex(" ").upper()
        return (
            f" ({t_us / 1e6:.6f})  can0  {frame_id:0{8 if extended else 3}X}   [{len(data)}]  "
            f"{payload}"
        )

    return _lines("", line, frames)


def asc(frames, base="hex"):
    """As converters write it: with FD frames on classic lines, and nothing after the bytes."""

    def line(number, t_us, frame_id, extended, remote, data):
        digits = "02X" if base == "hex" else "d"
        code = FRAME_LENGTHS.index(len(data))
        payload = "r" if remote else f"d {code}" + "".join(f" {byte:{digits}}" for byte in data)
        return f"{t_us / 1e6 - START_S:11.6f} 1 {frame_id:{digits}}{'x' * extended} Rx {payload}"

    return _lines(
        f"date Tue Nov 14 10:13:20 pm 2023\nbase {base} timestamps absolute", line, frames
    )


def trc(frames, version="2.1"):
    def line(number, t_us, frame_id, extended, remote, data):
        offset_ms = t_us / 1000 - START_S * 1000
        name = f"{frame_id:0{8 if extended else 4}X}"
        if version == "1.1":
            return (
                f"{number:6}) {offset_ms:9.1f}  Rx  {name}  {len(data)}  "
                f"{'RTR' if remote else data.hex(' ')}"
            )
        kind = "RR" if remote else "FD" if len(data) > 8 else "DT"
        return (
            f"{number:6} {offset_ms:9.3f} {kind} 1 {name} Rx - {FRAME_LENGTHS.index(len(data))}  "
            f"{data.hex(' ')}"
        )

    columns = "" if version == "1.1" else "\n;$COLUMNS=N,O,T,B,I,d,R,L,D"
    return _lines(f";$FILEVERSION={version}\n;$STARTTIME=45244.5{columns}", line, frames)


def savvycan(frames):
    def line(number, t_us, frame_id, extended, remote, data):
        payload = data.hex(",").upper()
        return f"{t_us},{frame_id:08X},{str(extended).lower()},Rx,0,{len(data)},{payload}"

    return _lines("Time Stamp,ID,Extended,Dir,Bus,LEN,D1,D2,D3,D4,D5,D6,D7,D8", line, frames)


def canedge_csv(frames):
    def line(number, t_us, frame_id, extended, remote, data):
        # a remote frame's is that of the frame it asks for
        length = 4 if remote and number % 2 else len(data)
        code = FRAME_LENGTHS.index(length)
        head = f"{t_us / 1e6:.6f};1;{frame_id:X};{extended:d};{code};{length}"
        return f"{head};0;0;0;0;{remote:d};{data.hex().upper()}"

    return _lines(
        "TimestampEpoch;BusChannel;ID;IDE;DLC;DataLength;Dir;EDL;BRS;ESI;RTR;DataBytes",
        line,
        frames,
    )


class _Mdf:
    """Writes the blocks of an MDF 4 file one after another."""

    def __init__(self, unfinished):
        signature = b"UnFinMF " if unfinished else b"MDF     "
        self.content = bytearray(
            struct.pack("<8s8s8s4xH30xH2x", signature, b"4.11    ", b"test    ", 411, unfinished)
        )
        self.header = self.block("HD", [0] * 6, struct.pack("<Q4xB19x", START_S * 10**9, 2))

    def block(self, kind, links, body):
        self.content += bytes(-len(self.content) % 8)
        address = len(self.content)
        length = 24 + 8 * len(links) + len(body)
        self.content += (
            struct.pack(f"<4s4xQQ{len(links)}Q", f"##{kind}".encode(), length, len(links), *links)
            + body
        )
        return address

    def link(self, block, place, target):
        struct.pack_into("<Q", self.content, block + 24 + 8 * place, target)

    def conversion(self, kind, *values):
        return self.block(
            "CC", [0] * 4, struct.pack(f"<BxHHH16x{len(values)}d", kind, 0, 0, len(values), *values)
        )

    def channel(
        self, name, following, place, *, kind=0, data_type=0, conversion=0, members=0, data=0
    ):
        """`place` is the first bit and the number of bits."""
        text = self.block("TX", [], name.encode() + bytes(8 - len(name) % 8))
        body = struct.pack(
            "<BBBBIII56x", kind, kind == 2, data_type, place[0] % 8, place[0] // 8, place[1], 0
        )
        return self.block("CN", [following, members, text, 0, conversion, data, 0, 0], body)

    def group(self, record_id, following, channels, *, count=0, flags=6, size=0):
        source = self.block("SI", [0] * 3, struct.pack("<BB6x", 2, 2)) if channels else 0
        body = struct.pack("<QQHH4xII", record_id, count, flags, ord("."), size, 0)
        return self.block("CG", [following, channels, 0, source, 0, 0], body)

    def frame_channels(self, bus, extended, holder):
        """A time, an ID and a length code, then the bytes, or their offset in `holder`.

        The rest is not stored.
        """
        table = [number for pair in enumerate(FRAME_LENGTHS) for number in pair]
        members = 0
        for name, place, options in [
            ("DataBytes", (88, 64), {"data_type": 10, "kind": 1 if holder else 0, "data": holder}),
            ("DataLength", (80, 4), {"conversion": self.conversion(5, *table)}),
            ("DLC", (80, 4), {}),
            ("IDE", (0, 0), {"kind": 6, "conversion": self.conversion(1, extended, 0)}),
            ("ID", (50, 29), {}),
            ("BusChannel", (0, 0), {"kind": 6, "conversion": self.conversion(1, bus, 0)}),
        ]:
            members = self.channel(f"CAN_DataFrame.{name}", members, place, **options)
        frame = self.channel("CAN_DataFrame", 0, (48, 104), data_type=10, members=members)
        return self.channel(
            "Timestamp", frame, (0, 48), kind=2, conversion=self.conversion(1, 0, 1e-6)
        )


def _record(t_ns, frame_id, data, last_field):
    t_us = (t_ns - START_S * 10**9) // 1000
    code = FRAME_LENGTHS.index(len(data))
    return t_us.to_bytes(6, "little") + struct.pack(
        "<IB8s", (frame_id & ID_MASK) << 2, code, last_field
    )


def canedge_mf4(frames, bus=2, *, unfinished_offsets=False):
    """As a CANedge leaves it: unfinalised, with mixed records of a group for each kind of frame."""
    mdf = _Mdf(unfinished=0x25 | 0x40 * unfinished_offsets)
    long_payloads = mdf.group(4, 0, 0, flags=1)
    groups = long_payloads
    for record_id, extended, holder in [(3, False, long_payloads), (2, True, 0), (1, False, 0)]:
        groups = mdf.group(record_id, groups, mdf.frame_channels(bus, extended, holder), size=19)
    data_group = mdf.block("DG", [0, groups, 0, 0], struct.pack("<B7x", 1))
    mdf.link(mdf.header, 0, data_group)
    mdf.link(data_group, 2, mdf.block("DT", [], b""))
    offset = 0
    for t_ns, frame_id, data in frames:
        if len(data) > 8:
            mdf.content += b"\3" + _record(t_ns, frame_id, data, offset.to_bytes(8, "little"))
            mdf.content += b"\4" + struct.pack("<I", len(data)) + data
            offset += 0 if unfinished_offsets else 4 + len(data)
        else:
            mdf.content += (b"\2" if frame_id & EXTENDED_FLAG else b"\1") + _record(
                t_ns, frame_id, data, data
            )
    return bytes(mdf.content)


def sorted_mf4(frames, packing, *, unfinished_list=False):
    """One group of short frames with 11-bit IDs, described first and then stored in a list of
    blocks.
    """
    mdf = _Mdf(unfinished=0x11 * unfinished_list)
    group = mdf.group(
        0, 0, mdf.frame_channels(1, False, 0), count=0 if unfinished_list else len(frames), size=19
    )
    data_group = mdf.block("DG", [0, group, 0, 0], bytes(8))
    mdf.link(mdf.header, 0, data_group)
    records = b"".join(_record(*frame, frame[2]) for frame in frames)
    # some records span two
    chunks = [records[start : start + 200] for start in range(0, len(records), 200)]
    data_list = mdf.block("DL", [0] * (1 + len(chunks)), struct.pack("<B3xIQ", 1, len(chunks), 200))
    mdf.link(data_group, 2, data_list)
    for place, chunk in enumerate(chunks, 1):
        if packing == "plain":
            block = mdf.block("DT", [], chunk)
        else:
            transposed = packing == "transposed"
            whole = len(chunk) // 19 * 19
            columns = b"".join(chunk[column:whole:19] for column in range(19)) + chunk[whole:]
            packed = zlib.compress(columns if transposed else chunk)
            body = struct.pack(
                "<2sBxIQQ", b"DT", transposed, 19 * transposed, len(chunk), len(packed)
            )
            block = mdf.block("DZ", [], body + packed)
        if place == 1 or not unfinished_list:
            mdf.link(data_list, place, block)
    return bytes(mdf.content)
