"""Reads from the native core what each of its layers takes and gives.

Each layer declares that once, where it is registered in C++. See `Signature` in src/core/layer.h.
"""

import ctypes
import functools
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from . import loader


class Port(Enum):
    """The dtypes that an input or a result of a native layer may have."""

    ANY = "any floating dtype: it is read exactly, or written with one rounding"
    OWN = "the one dtype that the layer works in"
    ROUNDED = "any floating dtype, which the layer rounds to its own as it reads"
    INDEX = "any dtype at all, as of indices, lengths or a mask"
    SUMS = "the layer's own dtype, or float32 for its sums unrounded"


class Signature(NamedTuple):
    inputs: tuple[Port, ...]
    #: The numbers of inputs that the layer accepts.
    counts: range
    results: tuple[Port, ...]
    #: Any of "half", "channels_last", "exact" and "random".
    traits: frozenset[str]
    #: The positions of the inputs that stock's backward pass reads again, and sees writes to.
    rereads: tuple[int, ...]
    #: The positions of the running statistics, which the layer writes to in training.
    updates: tuple[int, ...]

    def port(self, position: int) -> Port:
        return self.inputs[min(position, len(self.inputs) - 1)]


@functools.cache
def signatures() -> dict[str, Signature]:
    """Each native layer's signature, by its name. Only the native back end may call this."""
    export = loader.loaded().gmp_signatures
    export.restype = ctypes.c_char_p
    rows = (line.split("\t") for line in export().decode().splitlines())
    return {name: _parse(*map(str.split, fields)) for name, *fields in rows}


def _parse(*fields: list[str]) -> Signature:
    inputs, results, _, traits, rereads, updates = fields
    names, ports = zip(*(word.rstrip("?*").split(":") for word in inputs), strict=True)
    fewest = sum(word[-1] not in "?*" for word in inputs)
    return Signature(
        tuple(Port[port.upper()] for port in ports),
        range(fewest, 2**31 if inputs[-1].endswith("*") else len(inputs) + 1),
        tuple(Port[port.upper()] for port in results),
        frozenset(traits),
        tuple(map(names.index, rereads)),
        tuple(map(names.index, updates)),
    )


def drops_out(layer: str, attrs: Mapping[str, str]) -> bool:
    """Whether a native layer with these attributes draws random numbers."""
    rates = (float(value) for key, value in attrs.items() if key.startswith("rate"))
    return "random" in signatures()[layer].traits and any(rates)
