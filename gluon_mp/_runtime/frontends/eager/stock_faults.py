"""Keeps an eager call from a stock kernel that contradicts MXNet's documentation.

A small operator goes to stock and a large one to the native core, and both must give one answer.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from mxnet import autograd, nd

from ...._compiler.passes import wrong_gradients
from ...._ir.graph import Node
from ...._mxnet.arrays import Call, in_mode, invoke, is_on_cpu
from ...._ops import LOSS_HEADS, definition
from ...launch.input_specs import tracked, wants_gradient

#: A recorded loss head runs as a graph, whose passes correct it.
OPERATORS = (wrong_gradients.OPERATORS - LOSS_HEADS) | {"Pooling"}


def needs_core(call: Call) -> bool:
    """True for an `RNN` with `sequence_length` or dropout, which stock's kernel would ignore."""
    if call.op != "RNN" or not is_on_cpu(call.inputs[0]):
        return False
    node = Node(call.op, "", [], [], call.attrs)
    return bool(definition(call.op).needs_core(node, autograd.is_training()))


def _wants_gradient(x: nd.NDArray) -> bool:
    entry = tracked(x)
    return entry.spec(True).wants_gradient if entry else wants_gradient(x)


def applies(op: str, inputs: Sequence[nd.NDArray], attrs: Mapping[str, str]) -> bool:
    """Whether stock's kernel would get this call's gradient wrong."""
    if op not in OPERATORS or not autograd.is_recording():
        return False
    if op == "Pooling":
        return not autograd.is_training()
    if op == "BatchNorm" and not is_on_cpu(inputs[0]):
        return not autograd.is_training()
    if op == "Deconvolution" and not is_on_cpu(inputs[0]):
        return False
    is_wrong = wrong_gradients.goes_wrong(op, inputs, attrs, _wants_gradient)
    return is_wrong and inputs[-1].stype == "default"


def run(call: Call) -> Any:
    """Runs a call with stock's kernels, and works around the fault if one `applies`."""
    if not applies(call.op, call.inputs, call.attrs):
        return call.run()
    if call.op == "Pooling":
        # Outside training mode, max pooling does not store the indices that its backward needs.
        with in_mode(True, True):
            return call.run()
    if call.op == "BatchNorm" and not is_on_cpu(call.inputs[0]):
        # cuDNN's backward pass always uses the batch's statistics. This setting bypasses cuDNN.
        return call._replace(attrs={**call.attrs, "use_global_stats": "True"}).run()
    op, inputs, attrs = wrong_gradients.equivalent(call.op, call.inputs, call.attrs, invoke)
    return call._replace(op=op, inputs=inputs, attrs=attrs).run()
