"""The errors that Limphome raises on purpose. Each message is written for the user."""

import difflib
from collections.abc import Iterable

MOST_NAMES_LISTED = 12


class LimphomeError(Exception):
    """The root of them all."""


class InputError(LimphomeError):
    """A file, port or argument cannot be used. Commands exit with status 2."""


class CheckError(LimphomeError):
    """The input was sound, and a check on it failed. Commands exit with status 1."""


def cause_of(error: Exception) -> str:
    """Return what went wrong, to end a sentence with.

    An OSError's number and file name are left out.
    """
    return str(getattr(error, "strerror", None) or error).rstrip(".")


def problem_of(error: LimphomeError | OSError) -> str:
    """Return the sentence that tells the user of an error."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {cause_of(error)}."
    return str(error)


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that points from a wrong name to the nearest valid one."""
    names = {valid_name.casefold(): valid_name for valid_name in valid}
    if not names:
        return "There is none to choose from."
    few = len(names) <= MOST_NAMES_LISTED
    nearest = difflib.get_close_matches(name.casefold()[:200], names, n=1, cutoff=0.5 if few else 0)
    if nearest:
        return f"Did you mean {names[nearest[0]]!r}?"
    return f"Choose from {', '.join(names.values())}."


def check_version(what: str, found: int, newest: int) -> None:
    """Refuse a file whose format is newer than this release."""
    if found > newest:
        raise InputError(
            f"{what} has format version {found}, and this Limphome reads up to {newest}. Upgrade "
            "Limphome."
        )
