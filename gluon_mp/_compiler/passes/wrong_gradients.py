"""The calls for which a stock kernel computes a wrong gradient, each with an equivalent that works.

Graphs and eager calls share these rules. An operand is a graph's `Value` or an `NDArray`, and
`emit(op, inputs, **attrs)` makes a node or calls the operator.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from ..._ir.graph import Graph, Node, Replacement, Value, derive, is_channels_last
from ..._ops import definition, operators_where

Attrs = Mapping[str, str]
#: The name, inputs and attributes of the last operator of an equivalent.
Rewrite = tuple[str, list[Any], dict[str, str]]

_TRUE = "True", "true", "1"
#: These go wrong on any device.
NUMPY_OPERATORS = frozenset({"_npi_where_lscalar", "_npi_where_rscalar", "_npi_matmul"})
#: These leave the gradient of a label, a length or a mask uninitialised.
SKIPPING_OPERATORS = operators_where(lambda op: op.unwritten_gradients)
#: These go wrong in oneDNN's kernels, so only on a CPU.
CPU_OPERATORS = frozenset({"BatchNorm", "FullyConnected"})
#: `avoid_cpu_faults` rewrites a graph's `Deconvolution`, once it is channels-first.
OPERATORS = NUMPY_OPERATORS | SKIPPING_OPERATORS | CPU_OPERATORS | {"Deconvolution"}


def goes_wrong(
    op: str, inputs: Sequence[Any], attrs: Attrs, wants_gradient: Callable[[Any], bool]
) -> bool:
    """Whether stock would get a gradient of this call wrong. `op` is one of `OPERATORS`."""
    if op == "FullyConnected":  # with a frozen weight, it leaves its bias's gradient unwritten
        return len(inputs) == 3 and not wants_gradient(inputs[1]) and wants_gradient(inputs[2])
    if op == "Deconvolution":
        # It crashes if its weight's gradient goes to an array that has no memory yet, as in a sum
        # over two calls, in `autograd.grad`, and under automatic loss scaling.
        node = Node(op, "", [], [], dict(attrs))
        is_plain = not (is_channels_last(node) or any(node.ints("target_shape")))
        return is_plain and len(inputs) > 1 and wants_gradient(inputs[1])
    if op == "BatchNorm":
        # Unless its input is NCHW, it reshapes that and the gradient, and raises if either has one
        # of oneDNN's layouts, as a pooling's may. A matrix never has.
        rank, is_alone = len(inputs[0].shape), attrs.get("output_mean_var") not in _TRUE
        is_reshaped = rank > 2 and (rank, attrs.get("axis", "1")) != (4, "1")
        is_affected = is_reshaped and is_alone and 0 not in inputs[0].shape
        return is_affected and any(map(wants_gradient, inputs[:3]))
    if op == "_npi_matmul":  # it sums a broadcast operand's gradient over the wrong matrices
        a, b = (x.shape for x in inputs)
        broadcasts = min(len(a), len(b)) > 2 and a[:-2] != b[:-2] and 0 not in (*a, *b)
        return broadcasts and any(map(wants_gradient, inputs))
    if op in NUMPY_OPERATORS:  # `where` sends the gradient to the elements that it did not select
        return wants_gradient(inputs[1])
    unwritten = definition(op).unwritten_gradients
    return any(wants_gradient(x) for at, x in enumerate(inputs) if at in unwritten)


def equivalent(op: str, inputs: Sequence[Any], attrs: Attrs, emit: Callable[..., Any]) -> Rewrite:
    """Computes the same as a call that `goes_wrong`, with operators whose gradients are right."""

    def batch_of_zeros(x: Any) -> Any:
        for axis in (-1, -2):
            x = emit("slice_axis", [x], axis=axis, begin=0, end=1)
        return emit("zeros_like", [x])

    if op == "FullyConnected":
        product = emit(op, inputs[:2], **{**attrs, "no_bias": "True"})
        return "broadcast_add", [product, emit("Reshape", inputs[2:], shape=(-1,))], {}
    if op == "Deconvolution":
        return as_convolution(inputs, attrs, emit)
    if op == "BatchNorm":  # a slice never runs in place, so it makes both directions plain
        whole = {"axis": "0", "begin": "0", "end": "None"}
        plain = emit("slice_axis", inputs[:1], **whole)
        return "slice_axis", [emit(op, [plain, *inputs[1:]], **attrs)], whole
    if op == "_npi_matmul":
        pairs = zip(inputs, map(batch_of_zeros, inputs[::-1]), strict=True)
        return op, [emit("_npi_add", pair) for pair in pairs], dict(attrs)
    if op in NUMPY_OPERATORS:
        mask, x = inputs
        number = emit("_npi_full_like", [emit("BlockGrad", [x])], fill_value=attrs["scalar"])
        return "_npi_where", [mask, *([number, x] if op.endswith("lscalar") else [x, number])], {}
    unwritten = definition(op).unwritten_gradients
    blocked = [emit("BlockGrad", [x]) if at in unwritten else x for at, x in enumerate(inputs)]
    return op, blocked, dict(attrs)


def as_convolution(inputs: Sequence[Any], attrs: Attrs, emit: Callable[..., Any]) -> Rewrite:
    """Rewrites a channels-first transposed convolution as a plain one.

    That puts zeros between the input's pixels, flips the kernel, and swaps its two channel axes.
    """
    (x, weight, *bias), node = inputs, Node("Deconvolution", "", [], [], dict(attrs))
    kernel, groups = node.ints("kernel"), node.attr("num_group", 1)
    count, axes = len(kernel), tuple(range(2, len(kernel) + 2))
    dilate, strides = (node.ints(key, count, 1) for key in ("dilate", "stride"))
    for axis, stride, extra in zip(axes, strides, node.ints("adj", count), strict=True):
        if stride > 1:
            zeros = [emit("zeros_like", [x])] * (stride - 1)
            x = emit("stack", [x, *zeros], axis=axis + 1, num_args=stride)
            x = emit("Reshape", [x], shape=(0,) * axis + (-3, -2))
            x = emit("slice_axis", [x], axis=axis, begin=0, end=extra + 1 - stride or None)
    weight = emit("Reshape", [emit("reverse", [weight], axis=axes)], shape=(-4, groups, -1, -2))
    weight = emit("Reshape", [emit("SwapAxis", [weight], dim1=1, dim2=2)], shape=(-3, -2))
    windows = zip(kernel, dilate, node.ints("pad", count), strict=True)
    pads = [(size - 1) * gap - pad for size, gap, pad in windows]
    settings = {"kernel": kernel, "dilate": dilate, "no_bias": not bias, "num_group": groups}
    settings |= {"num_filter": node.attr("num_filter"), "pad": tuple(max(n, 0) for n in pads)}
    op, operands = "Convolution", [x, weight, *bias]
    for axis, pad in zip(axes, pads, strict=True):
        if pad < 0:
            op, operands = "slice_axis", [emit(op, operands, **settings)]
            settings = {"axis": axis, "begin": -pad, "end": pad}
    return op, operands, {key: str(value) for key, value in settings.items()}


def is_wrong(node: Node) -> bool:
    """`goes_wrong`, for any node of a graph."""
    return node.op in OPERATORS and goes_wrong(node.op, node.inputs, node.attrs, _wants_gradient)


def _wants_gradient(value: Value) -> bool:
    return value.node.wants_gradient


def correct_gradients(graph: Graph, operators: Container[str], **marks: str) -> Graph:
    """Replaces the wrong nodes among `operators`. Each added node gets the attributes `marks`."""

    def rewriter(node: Node) -> Replacement:
        def emit(op: str, inputs: Sequence[Value], **attrs: Any) -> Value:
            return derive(op, inputs, name=node.name if op == node.op else "", **attrs, **marks)

        if node.op not in operators or not is_wrong(node):
            return None
        op, inputs, attrs = equivalent(node.op, node.inputs, node.attrs, emit)
        return node.replace(op=op, inputs=inputs, attrs=attrs)

    return graph.map(rewriter) if any(node.op in operators for node in graph.nodes) else graph
