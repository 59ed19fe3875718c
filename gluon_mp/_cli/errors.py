"""Faults that are the user's to mend, which get one line and no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """A fault in the user's data, flags or installation. Its text names the cause and a remedy."""


@contextmanager
def reported(*others: type[Exception]) -> Iterator[None]:
    """Ends the process with status 1 and one line, on an `InputError` or one of the `others`."""
    kinds: tuple[type[Exception], ...] = (InputError, *others)
    try:
        yield
    except kinds as error:
        if isinstance(error, OSError) and error.filename:
            sys.exit(f"error: {error.filename}: {error.strerror}")
        sys.exit(f"error: {error}")


def last_line(error: BaseException) -> str:
    """The cause in another library's error, without the stack that MXNet puts above it."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:200]
