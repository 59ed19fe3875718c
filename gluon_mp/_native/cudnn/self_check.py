"""Tests the operator on the user's GPU before a model relies on it.

It uses stock executors, which touch neither autograd's graph nor MXNet's random state.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet import Context, MXNetError, nd
from mxnet.base import _LIB, c_handle_array, check_call

from ..._dtypes import FLOAT16, FLOAT32
from ..._mxnet.registry import operator_symbol
from .library import ADD_RELU, INFERENCE, NONE, OPERATOR, load_cudnn

#: NHWC shapes for the comparison: a tiny one with odd sizes, and one that takes many thread blocks.
_SHAPES = (2, 5, 7, 12), (8, 20, 20, 72)
_SETTINGS = {"eps": "0.01", "momentum": "0.25"}
#: The largest error, relative to an array's norm. One rounding to float16 gives about 0.0002.
_TOLERANCE = 0.004


@functools.lru_cache(4096)
def refusal(device: Context, variant: str, shape: tuple[int, ...]) -> str | None:
    """Says why the operator must not run on NHWC data of this shape, or returns None if it may."""
    if math.prod(shape) >= 2**31:
        return "cuDNN takes fewer than 2^31 values in a tensor"
    try:
        if reason := _disagreement(device, variant):
            return reason
        # cuDNN may decline a shape in either pass, so run both once, on uninitialised data.
        x = nd.empty(shape, device, FLOAT16)
        vectors = [nd.empty(shape[-1:], device) for _ in range(4)]
        run = _ours(variant, x, vectors, residual=x)
        if variant != INFERENCE:
            run.backward(x)
    except MXNetError as error:
        if OPERATOR not in str(error):
            raise
        return str(error).rpartition("[0] ")[2].strip()  # MXNet puts the operator's message last
    return None


class _Run:
    """Runs one BatchNorm's forward pass, and then any number of backward passes."""

    def __init__(
        self, op: str, attrs: dict[str, str], inputs: Sequence[nd.NDArray], training: bool
    ) -> None:
        symbol: Any = operator_symbol(op, _SETTINGS | attrs, len(inputs), "norm")
        self.statistics, trained = [*inputs[3:5]], [*inputs[:3], *inputs[5:]]
        self.gradients = [nd.empty(x.shape, x.context, x.dtype) for x in trained]
        self.executor = symbol[0].bind(
            inputs[0].context, trained, self.gradients, aux_states=self.statistics
        )
        # `Executor.forward` and `backward` are patched to use mixed precision, so call MXNet's.
        check_call(_LIB.MXExecutorForward(self.executor.handle, int(training)))
        self.output = self.executor.outputs[0]
        self.output.wait_to_read()

    def backward(self, dy: nd.NDArray) -> list[nd.NDArray]:
        """Returns the gradients of the data, gamma, beta and any residual."""
        check_call(_LIB.MXExecutorBackwardEx(self.executor.handle, 1, c_handle_array([dy]), 1))
        self.gradients[0].wait_to_read()
        return self.gradients


def _ours(variant: str, x: nd.NDArray, vectors: Sequence[nd.NDArray], residual: nd.NDArray) -> _Run:
    inputs = [x, *vectors, *[residual] * (variant == ADD_RELU)]
    return _Run(OPERATOR, {"variant": variant}, inputs, variant != INFERENCE)


@functools.cache
def _disagreement(device: Context, variant: str) -> str | None:
    reasons = (load_cudnn(device) or _compare(device, variant, shape) for shape in _SHAPES)
    return next(filter(None, reasons), None)


def _compare(device: Context, variant: str, shape: tuple[int, ...]) -> str | None:
    """Compares with stock's channels-first BatchNorm in float32. NumPy does the add and ReLU."""

    def send(values: np.ndarray, dtype: str = FLOAT32) -> nd.NDArray:
        return nd.array(np.ascontiguousarray(values, dtype), device, dtype)

    def first(values: np.ndarray) -> nd.NDArray:
        return send(values.transpose(0, 3, 1, 2))

    def last(array: nd.NDArray) -> np.ndarray:
        return array.asnumpy().transpose(0, 2, 3, 1)

    random = np.random.default_rng(0)
    *vectors, scale, shift = random.uniform(0.5, 2, (6, shape[-1]))
    x, residual, dy = random.standard_normal((3, *shape)).astype(FLOAT16)
    x = (x * scale + shift).astype(FLOAT16)

    training = variant != INFERENCE
    stock = _Run("BatchNorm", {"fix_gamma": "False"}, [first(x), *map(send, vectors)], training)
    ours = _ours(variant, send(x, FLOAT16), [*map(send, vectors)], send(residual, FLOAT16))
    if not training:
        return _difference([ours.output, *ours.statistics], [last(stock.output), *vectors[2:]])

    y = last(stock.output) + residual * (variant == ADD_RELU)
    is_passed = (y > 0) | (variant == NONE)
    dy[abs(y) < 0.05] = 0  # rounding may put these on either side of the ReLU's corner
    dx, *others = stock.backward(first(dy * is_passed))
    kept = [array.asnumpy() for array in (*stock.statistics, *others)]
    expected = [y * is_passed, *kept[:2], last(dx), *kept[2:], dy * is_passed]

    # Loss scaling needs an overflow to reach the gradients, and then repeats the backward pass.
    overflowed = np.where(y == y.max(), np.inf, dy)
    if any(np.isfinite(g.asnumpy()).all() for g in ours.backward(send(overflowed, FLOAT16))):
        return "it turns an overflow into a finite gradient"
    return _difference([ours.output, *ours.statistics, *ours.backward(send(dy, FLOAT16))], expected)


def _difference(actual: Sequence[nd.NDArray], expected: Sequence[np.ndarray]) -> str | None:
    """Describes the first that differs of: the output, the running statistics, any gradients."""
    gradients = (f"gradient of {name}" for name in ("the data", "gamma", "beta", "the residual"))
    names = "output", "running mean", "running variance", *gradients
    for name, array, values in zip(names, actual, expected, strict=False):
        reference = values.astype(FLOAT32)
        error = np.linalg.norm(array.asnumpy() - reference) / np.linalg.norm(reference)
        if not error <= _TOLERANCE:
            return f"its {name} differs from stock BatchNorm's by {error:.1%}"
    return None
