"""Replaces channels-last BatchNorms with our operator that calls cuDNN.

MXNet keeps every output of an extension operator for the backward pass. So in training it also
does the residual add and the ReLU that follow it, whose result would be kept anyway.
"""

from collections.abc import Iterator
from functools import partial

from ...._dtypes import FLOAT16, FLOAT32
from ...._ir.annotations import ADDS
from ...._ir.graph import Graph, Node, Pass, Replacement, Value, derive
from ...._ir.patterns import Native, Stock, fusion
from ...._native.cudnn import library
from ...._warnings import warn_once
from .folding import has_fixed_statistics


def can_run(node: Node, training: bool) -> bool:
    """Whether a node is a BatchNorm that one of cuDNN's NHWC kernels takes."""
    if node.op != "BatchNorm" or node.dtype != FLOAT16 or len(node.types) > 1:
        return False
    if node.attr("cudnn_off") or node.input_rank != 4 or node.axis(1) != 3:
        return False
    # The running statistics are updated in place, so they must be the graph's own inputs.
    mean, variance = (value.node.source for value in node.inputs[3:])
    if not (mean and variance and mean.shape and mean.dtype == variance.dtype == FLOAT32):
        return False
    if has_fixed_statistics(node, training):
        if node.wants_gradient:  # cuDNN's backward pass always uses the batch's statistics
            return False
    elif mean.shape[0] % 4:
        return False
    if not library.register():
        warn_of_refusal("it was not compiled when gluon_mp was installed, which needs g++")
    return bool(library.register())


def warn_of_refusal(reason: str) -> None:
    warn_once(f"BatchNorm stays channels-first, since cuDNN's NHWC kernel is unusable: {reason}.")


def _operator(variant: str, norm: Node, *absorbed: Node) -> Node:
    x, gamma, *others = norm.inputs
    if norm.attr("fix_gamma", True):
        gamma = derive("ones_like", [gamma])
    residual = absorbed[0].inputs[1:] if absorbed else ()
    settings = {
        "variant": variant,
        "eps": norm.attr("eps", 1e-3),
        "momentum": norm.attr("momentum", 0.9),
    }
    return norm.replace(
        op=library.OPERATOR,
        inputs=[x, gamma, *others, *residual],
        attrs={key: str(value) for key, value in settings.items()},
        note=" ".join(node.name for node in absorbed),
    )


def _is_relu(node: Node) -> bool:
    return node.dtype == FLOAT16 and (node.attr("act_type") or node.definition.computes) == "relu"


def _is_residual_add(node: Node) -> bool:
    if node.definition.computes != "add" or len(node.inputs) != 2:
        return False
    a, b = node.inputs  # `broadcast_add` qualifies only if it cannot broadcast
    return a.dtype == b.dtype and (node.op == "elemwise_add" or a.shape == b.shape)


def passes(training: bool) -> Iterator[Pass]:
    """One pass for each variant of the operator. The longest chains of nodes come first."""

    def norm(is_fixed: bool) -> Native:
        def accepts(node: Node) -> bool:
            return has_fixed_statistics(node, training) == is_fixed and can_run(node, training)

        return Stock("BatchNorm", when=accepts)

    add, relu = Stock(when=_is_residual_add), Stock(when=_is_relu)
    chains = {
        library.ADD_RELU: [norm(is_fixed=False), add, relu],
        library.RELU: [norm(is_fixed=False), relu],
        library.NONE: [norm(is_fixed=False)],
        library.INFERENCE: [norm(is_fixed=True)],
    }
    return (fusion(*steps)(partial(_operator, variant)) for variant, steps in chains.items())


def copy_accumulating_inputs(graph: Graph) -> Graph:
    """Passes each input with grad_req="add" through a stock copy, whose backward pass adds.

    MXNet does not tell an extension operator of that request, so ours always overwrites.
    """

    def copied(value: Value) -> Value:
        return derive("_copy", [value]) if ADDS in value.node.attrs else value

    def rewriter(node: Node) -> Replacement:
        if node.op != library.OPERATOR:
            return None
        trained, statistics, residual = node.inputs[:3], node.inputs[3:5], node.inputs[5:]
        return node.replace(inputs=[*map(copied, trained), *statistics, *map(copied, residual)])

    return graph.map(rewriter)
