"""Faults that are the user's to mend, which get one line and no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """A fault in the user's data, flags or installation. Its text names the cause and a remedy."""


@contextmanager
def reported() -> Iterator[None]:
    """Ends the process with status 1 and one line, on an `InputError`."""
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {error}")
