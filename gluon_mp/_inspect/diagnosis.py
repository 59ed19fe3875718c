"""Finds the first layer that is not finite, and shows where gradients lie in float16's range."""

import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, nd

from .._dtypes import FLOAT32, FLOATS
from .._files import replacing
from .._graph.graph import CAST, Casts, Graph, Node, Value, derive
from .._mxnet.arrays import dtype_of, invoke
from .._mxnet.hooks import Call
from .._runtime import handoff, loss_heads, patch_table, scopes

_PROBE = "_gluon_mp_probe"
#: Stands on both sides of a probe: a CustomOp reads freed memory if it is given an array, or a
#: gradient, in one of oneDNN's blocked layouts. This copy is never made in place.
_PLAIN_COPY = "tile"
#: Gradients are counted by their binary exponent, of which float32 has these.
_EXPONENTS = np.arange(-149, 128)
#: Below half its smallest value, float16 rounds to zero; from 2^16 on, to infinity.
_UNDERFLOW, _SUBNORMAL, _OVERFLOW = -25, -14, 16


class Diagnosis:
    """What `amp.diagnose` saw. Read it after the scope."""

    def __init__(self) -> None:
        #: The first layer that met a value that is not finite, or None.
        self.layer: str | None = None
        #: Which value of that layer it was: "input", "output" or "gradient".
        self.kind: str | None = None
        #: The factor by which `amp.scale_loss` scaled the gradients.
        self.loss_scale = 1.0
        self._counts = np.zeros(len(_EXPONENTS), np.int64)

    def __str__(self) -> str:
        if self.layer is None:
            return "every output and gradient was finite"
        advice = {
            "input": "check the data, and the code that runs before this layer",
            "output": "if it overflows float16, use bfloat16 or amp.float_function for this layer",
            "gradient": "a dynamic loss scale recovers from this if it is rare",
        }[self.kind or ""]
        return f"the {self.kind} of {self.layer} is the first value that is not finite; {advice}"

    def underflow_share(self, loss_scale: float | None = None) -> float:
        """The share of non-zero gradients that float16 rounds to zero, at this or another scale."""
        below = self._exponents(loss_scale) < _UNDERFLOW
        return float(self._counts[below].sum() / max(self._counts.sum(), 1))

    def plot(self, path: str | os.PathLike[str], loss_scale: float | None = None) -> None:
        """Draws the gradients' magnitudes against float16's range. Needs matplotlib."""
        from matplotlib.figure import Figure

        if not self._counts.any():
            raise ValueError("no gradient was seen; run a backward pass inside amp.diagnose()")
        seen = self._counts > 0
        figure = Figure(figsize=(8, 4), layout="constrained")
        axes = figure.subplots()
        exponents = self._exponents(loss_scale)[seen]
        low, high = min(exponents[0], _UNDERFLOW) - 4, max(exponents[-1], _OVERFLOW) + 4
        axes.axvspan(low, _UNDERFLOW, color="tab:red", alpha=0.2, label="rounds to zero")
        axes.axvspan(_UNDERFLOW, _SUBNORMAL, color="tab:orange", alpha=0.2, label="loses precision")
        axes.axvspan(_OVERFLOW, high, color="tab:purple", alpha=0.2, label="overflows")
        axes.bar(exponents, 100 * self._counts[seen] / self._counts.sum(), 1, align="edge")
        scale, share = loss_scale or self.loss_scale, self.underflow_share(loss_scale)
        axes.set_title(f"At loss scale {scale:g}, {share:.2%} of gradients underflow float16")
        axes.set(
            xlabel="log2 of the scaled magnitude",
            ylabel="% of non-zero gradients",
            xlim=(low, high),
        )
        axes.legend()
        with replacing(path) as scratch:
            figure.savefig(scratch, format=scratch.suffix[1:] or "png")

    def _exponents(self, loss_scale: float | None) -> np.ndarray:
        if loss_scale is not None and not loss_scale > 0:
            raise ValueError(f"loss_scale must be positive, not {loss_scale!r}")
        return _EXPONENTS + np.log2((loss_scale or self.loss_scale) / self.loss_scale)

    def _see(self, layer: str, kind: str, values: np.ndarray) -> None:
        finite = np.isfinite(values)
        if self.layer is None and not finite.all():
            self.layer, self.kind = layer, kind
        if kind == "gradient":
            exponents = np.frexp(values[finite & (values != 0)])[1] - 1
            self._counts += np.bincount(exponents - _EXPONENTS[0], minlength=len(_EXPONENTS))


_numbers = itertools.count()
_diagnoses: "weakref.WeakValueDictionary[str, Diagnosis]" = weakref.WeakValueDictionary()


class _Probe(mx.operator.CustomOp):
    """An identity. On a layer's input it also sees the gradient that the layer computes."""

    def __init__(self, report: Callable[[str, np.ndarray], None], side: str) -> None:
        super().__init__()
        self.report, self.side = report, side

    def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        self.report(self.side, in_data[0].asnumpy())
        self.assign(out_data[0], req[0], in_data[0])

    def backward(
        self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
    ) -> None:
        if self.side == "input":
            self.report("gradient", out_grad[0].asnumpy())
        self.assign(in_grad[0], req[0], out_grad[0])


class _ProbeProperties(mx.operator.CustomOpProp):
    def __init__(self, diagnosis: str, layer: str, side: str) -> None:
        super().__init__()
        self.diagnosis, self.layer, self.side = diagnosis, layer, side

    def create_operator(self, ctx: Any, shapes: Any, dtypes: Any) -> _Probe:
        def report(kind: str, values: np.ndarray) -> None:
            diagnosis = _diagnoses.get(self.diagnosis)
            if diagnosis:
                diagnosis._see(self.layer, kind, values)

        return _Probe(report, self.side)


@functools.cache
def _register_probe() -> None:
    mx.operator.register(_PROBE)(_ProbeProperties)


class _Prober(scopes.Observer):
    def __init__(self, number: str) -> None:
        self.attrs = {"op_type": _PROBE, "diagnosis": number}

    def probe(self, graph: Graph) -> Graph:
        cast = Casts()

        def probed(value: Value, layer: str, side: str) -> Value:
            if value.dtype not in FLOATS or not value.rank:
                return value
            attrs: dict[str, Any] = {**self.attrs, "layer": layer, "side": side}
            plain = derive(_PLAIN_COPY, [cast(value, FLOAT32)], reps=(1,))
            seen = derive(_PLAIN_COPY, [derive("Custom", [plain], **attrs)], reps=(1,))
            return cast(seen, value.dtype)

        def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
            if not node.inputs:
                return None
            # A weight's gradient stays fp32 only if its layer reads the cast directly.
            if node.op == CAST and _is_parameter(node.inputs[0]):
                weight = probed(inputs[0], node.note, "input") if node.wants_gradient else inputs[0]
                return node.but(inputs=[weight]).results
            layer = node.name if node.op != CAST else f"the cast for {node.note}"
            inputs = [
                new if _is_cast_weight(old) or _is_fixed(old) else probed(new, layer, "input")
                for old, new in zip(node.inputs, inputs, strict=True)
            ]
            return [probed(value, layer, "output") for value in node.but(inputs=inputs).results]

        return graph.rewrite(rule)

    def operator(self, call: Call, run: Callable[[Call], Any]) -> Any:
        if call.out is not None:
            return run(call)
        layer = scopes.layer_name(call.op)

        def probed(x: nd.NDArray, side: str) -> nd.NDArray:
            dtype, parameter = dtype_of(x), handoff.parameter_of(x)
            if dtype not in FLOATS or x.stype != "default" or not (x.size and x.ndim):
                return x
            if parameter and (parameter.is_sparse or not parameter.wants_gradient):
                return x
            attrs: dict[str, Any] = {**self.attrs, "layer": layer, "side": side}
            plain = invoke(_PLAIN_COPY, [handoff.cast(x, FLOAT32)], reps=(1,))
            seen = invoke(_PLAIN_COPY, [invoke("Custom", [plain], **attrs)], reps=(1,))
            return handoff.cast(seen, dtype)

        results = run(call._replace(inputs=[probed(x, "input") for x in call.inputs]))
        return scopes.map_leaves(lambda x: probed(x, "output"), results)


def _is_parameter(value: Value) -> bool:
    return bool(value.node.source and value.node.source.is_parameter)


def _is_cast_weight(value: Value) -> bool:
    return value.node.op == CAST and _is_parameter(value.node.inputs[0])


def _is_fixed(value: Value) -> bool:
    source = value.node.source
    if not source:
        return not value.node.inputs  # a constant, whose size may be for its reader to infer
    return source.is_sparse or (source.is_parameter and not source.wants_gradient)


@contextmanager
def diagnose(raise_on_nonfinite: bool = True) -> Iterator[Diagnosis]:
    """A slow scope, for one step, that looks at every layer's values and gradients.

    If one is not finite, leaving the scope raises a FloatingPointError that names the first.
    """
    if autograd.is_recording():
        raise RuntimeError("put amp.diagnose() around autograd.record() and the backward pass")
    _register_probe()
    diagnosis, number = Diagnosis(), str(next(_numbers))
    _diagnoses[number] = diagnosis
    loss_heads.set_factor(1.0)
    with patch_table.borrowed(), scopes.observed_by(_Prober(number)):
        yield diagnosis
        nd.waitall()
    diagnosis.loss_scale = loss_heads.factor()
    if diagnosis.layer is not None and raise_on_nonfinite:
        raise FloatingPointError(str(diagnosis))
