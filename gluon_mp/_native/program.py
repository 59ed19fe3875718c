"""Writes the programs that the native core runs, and tells it about parameters' buffers."""

import ctypes
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import mxnet as mx

from .._dtypes import CODES
from .._mxnet.registry import load_operators
from . import loader

OPERATOR = "_gluon_mp_program"


class Instruction(NamedTuple):
    op: str
    name: str
    #: Of its one result, or of each of several.
    dtype: str | Sequence[str]
    #: The program's inputs are numbered first, then each instruction's results.
    inputs: Sequence[int]
    attrs: Mapping[str, str]


def operator_attrs(
    instructions: Sequence[Instruction],
    input_count: int,
    outputs: Sequence[int],
    mutated: Sequence[int] = (),
    trainable: Sequence[int] = (),
    random: bool = False,
) -> dict[str, str]:
    """The attributes of the operator that runs `instructions`."""

    def listed(numbers: Sequence[int]) -> str:
        return ",".join(map(str, numbers))

    lines = [
        f"inputs={input_count} outputs={listed(outputs)} mutated={listed(mutated)} "
        f"trainable={listed(trainable)} random={int(random)}"
    ]
    for op, name, dtype, inputs, attrs in instructions:
        codes = listed([CODES[each] for each in ([dtype] if isinstance(dtype, str) else dtype)])
        words = {"op": op, "name": plain_name(name), "dtype": codes, "in": listed(inputs)}
        lines.append(" ".join(f"{key}={value}" for key, value in {**words, **attrs}.items()))
    counts = {"input_count": str(input_count), "output_count": str(len(outputs))}
    return {"program": "\n".join(lines), **counts}


def plain_name(name: str) -> str:
    """A layer's name as one word of a program."""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def core() -> ctypes.CDLL | None:
    """The native core with its operator registered, or None where it is absent."""
    library = loader.library()
    return _registered(library) if library else None


@loader.once
def _registered(library: ctypes.CDLL) -> ctypes.CDLL:
    load_operators(str(loader.library_path()))
    library.gmp_register_buffer.argtypes = [ctypes.c_void_p, ctypes.c_int]
    library.gmp_stop_trace.restype = ctypes.c_char_p
    library.gmp_weight_casts.restype = ctypes.c_int64
    return library


def forget_buffer(address: int) -> None:
    """Unlike `core`, this works while the portable lowering is asked for."""
    loader.loaded().gmp_forget_buffer(ctypes.c_void_p(address))


class Timing(NamedTuple):
    op: str
    kernel: str
    direction: str
    seconds: float


@contextmanager
def timed_layers() -> Iterator[dict[str, list[Timing]]]:
    """Yields a mapping that holds, afterwards, each native layer's runs in the scope."""
    timings: dict[str, list[Timing]] = defaultdict(list)
    library = core()
    if library is None:
        yield timings
        return
    mx.nd.waitall()
    library.gmp_start_trace()
    try:
        yield timings
        mx.nd.waitall()
    finally:
        lines = library.gmp_stop_trace().decode().splitlines()
    for name, op, kernel, direction, nanoseconds in (line.split("\t") for line in lines):
        timings[name].append(Timing(op, kernel, direction, int(nanoseconds) / 1e9))
