"""Python bindings for the core's cost model, src/math/cost.cc."""

import ctypes
from enum import IntEnum
from typing import NamedTuple

from . import loader

Sizes = tuple[int, ...]


class Pass(IntEnum):
    FORWARD = 0
    INPUT_GRADIENT = 1
    WEIGHT_GRADIENT = 2


class ConvShape(NamedTuple):
    #: The shapes of the input and of the output, channels-first.
    x: Sizes
    y: Sizes
    groups: int
    kernel: Sizes
    stride: Sizes
    pad: Sizes
    dilation: Sizes


def lanes() -> int:
    """The number of float32 values in a SIMD vector."""
    return int(loader.loaded().gmp_vector_lanes())


def is_engine_forced() -> bool:
    """Whether GLUON_MP_ENGINE names an engine."""
    return bool(loader.loaded().gmp_is_engine_forced())


def convolution_cycles(s: ConvShape, step: Pass, x_is_first: bool, y_is_first: bool) -> int:
    """The cycles of one pass on one thread. The flags say which tensors are channels-first."""

    def triple(sizes: Sizes, otherwise: int = 1) -> Sizes:
        return (otherwise,) * (3 - len(sizes)) + sizes

    numbers = (*s.x[:2], s.y[1], s.groups, *triple(s.x[2:]), *triple(s.y[2:]), *triple(s.kernel))
    numbers += (*triple(s.stride), *triple(s.pad, 0), *triple(s.dilation))
    estimate = loader.loaded().gmp_convolution_cycles
    estimate.restype = ctypes.c_double
    shape = (ctypes.c_int64 * len(numbers))(*numbers)
    return int(min(estimate(shape, int(step), x_is_first, y_is_first), 1e18))
