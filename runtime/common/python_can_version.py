"""Which python-can is installed.

JetPack 6's Python can have no later one than 4.6, and 4.7 differs from it.
"""

import functools
import importlib.metadata

from packaging.version import Version


@functools.cache
def is_before_4_7() -> bool:
    return Version(importlib.metadata.version("python-can")) < Version("4.7")
