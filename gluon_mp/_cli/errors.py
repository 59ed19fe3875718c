"""Reports a user's mistake, such as a bad file or flag, in one line without a traceback."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

#: What MXNet adds to a message: the exception's name, and the time and place in its C++ source.
_MXNET_NOISE = re.compile(r"MXNetError: |\[\d\d:\d\d:\d\d\] \S+:\d+: ")


class InputError(Exception):
    """A mistake in the user's data, flags or installation. Its text gives a cause and a remedy.

    Example:
        raise InputError(f"{folder} has no images; give a folder of JPEG files")
    """


@contextmanager
def reported(*others: type[Exception]) -> Iterator[None]:
    """A context manager that turns an `InputError` into a one-line message and exit status 1.

    Args:
        others: More exception types to report in the same way.

    Example:
        with reported(OSError):
            text = Path("labels.txt").read_text()
    """
    kinds: tuple[type[Exception], ...] = (InputError, *others)
    try:
        yield
    except kinds as error:
        if isinstance(error, OSError) and error.filename:
            sys.exit(f"error: {error.filename}: {error.strerror}")
        sys.exit(f"error: {error}")


def last_line(error: BaseException) -> str:
    """Returns the last line of an exception's text. MXNet puts a C++ stack above the cause.

    Example:
        raise InputError(f"cannot load the model: {last_line(error)}")
    """
    line = (str(error).strip().splitlines() or [type(error).__name__])[-1]
    return _MXNET_NOISE.sub("", line)[:200]
