"""Cutting a DBC down to the lines that decoding needs, so that other flaws do no harm.

canmatrix gives the signals of a message whose line it cannot read to the message before, loses what
follows a comment with no end, and fails on some attributes.
"""

import re
from collections.abc import Callable

from limphome.runtime.blocks import EXTENDED_FLAG, ID_MASK

_MESSAGE = re.compile(r"BO_ (\d{1,10}) (\w+) ?: ?(\d{1,4})\b")
_FLOAT = re.compile(r"SIG_VALTYPE_ (\d{1,10}) (\w+) ?:? ?([12])\b")
_RANGES = re.compile(r"SG_MUL_VAL_ (\d{1,10}) (\w+ \w+ [\d, -]+)")
_LONG_NAME = re.compile(
    r'BA_ ("System(?:Message|Signal)LongSymbol" (?:BO|SG)_) (\d{1,10}) ((?:\w+ )?"\w+")'
)
_LONG_NAMES = [
    'BA_DEF_ BO_ "SystemMessageLongSymbol" STRING;',
    'BA_DEF_ SG_ "SystemSignalLongSymbol" STRING;',
]


def _frame_id(digits: str) -> int:
    """Some DBCs leave the flag off their 29-bit IDs."""
    return int(digits) | EXTENDED_FLAG * (0x7FF < int(digits) <= ID_MASK)


def lines_of(content: bytes) -> list[str]:
    return [" ".join(line.split()) for line in content.decode("utf-8-sig", "replace").splitlines()]


def essentials(lines: list[str]) -> bytes:
    messages = list[str]()
    rest = list(_LONG_NAMES)
    in_message = False
    for line in lines:
        if line.startswith("BO_ "):
            found = _MESSAGE.match(line)
            in_message = bool(found)
            if found:
                messages += ["", f"BO_ {_frame_id(found[1])} {found[2]}: {found[3]} Vector__XXX"]
        elif line.startswith("SG_ ") and in_message:
            messages.append(f" {line}" + " Vector__XXX" * line.endswith('"'))
        elif found := _FLOAT.match(line):
            rest.append(f"SIG_VALTYPE_ {_frame_id(found[1])} {found[2]} : {found[3]};")
        elif found := _RANGES.match(line):
            rest.append(f"SG_MUL_VAL_ {_frame_id(found[1])} {found[2].strip()};")
        elif found := _LONG_NAME.match(line):
            rest.append(f"BA_ {found[1]} {_frame_id(found[2])} {found[3]};")
    return "\n".join([*messages, "", *rest]).encode("ascii", "replace")


def j1939_test(lines: list[str]) -> Callable[[int], bool]:
    """Return a test of whether an ID is J1939's, by its message's format or else the DBC's."""
    text = "\n".join(line for line in lines if line.startswith("BA_"))
    listed = re.search(r'BA_DEF_ BO_ "VFrameFormat" ENUM(.*)', text)
    formats = {
        str(index): name
        for index, name in enumerate(re.findall(r'"(.*?)"', listed[1] if listed else ""))
    }
    own = re.findall(r'BA_ "VFrameFormat" BO_ (\d{1,10}) "?(\w+)', text)
    by_id = {_frame_id(number): "J1939" in formats.get(value, value) for number, value in own}
    whole = bool(re.search(r'BA_(DEF_DEF_)? "(ProtocolType|VFrameFormat)" "J1939', text))
    return lambda frame_id: by_id.get(frame_id, whole)
