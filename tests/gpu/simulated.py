"""A GPU that computes on the CPU, for the tests that need numbers.

`mx.gpu(n)` becomes a CPU context that calls itself a GPU. The float16 kernels that a CPU lacks run
in float32 between two casts, which is how cuDNN computes them. It checks nothing: tests/cuda_host
runs MXNet's real GPU code for that.

`python -m tests.gpu.simulated MODULE ARGS...` runs a program on it.
"""

import ctypes
import json
import runpy
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import gluon_mp  # noqa: F401

# isort: split
import mxnet as mx
from mxnet import autograd, nd
from mxnet.base import _LIB

from gluon_mp._compiler.backends.gpu.kernels import measure
from gluon_mp._compiler.passes.stock_workarounds import avoid_cpu_faults
from gluon_mp._compiler.symbol_io import symbols
from gluon_mp._ir.graph import Role, Source, derive
from gluon_mp._mxnet.arrays import dtype_of, invoke, operator_handle
from gluon_mp._mxnet.patches import Hold, Patch, Patches
from gluon_mp._mxnet.registry import name_of_handle
from gluon_mp._native.cudnn import library, self_check
from gluon_mp._ops import PRODUCTS

#: The number of the CPU context that stands for `gpu(0)`.
FIRST = 16
#: Operators that a GPU computes in float32 internally, even on float16 arrays.
WIDE = PRODUCTS | {"Pooling"}
_cached_op_init = nd.CachedOp.__init__


def gpu(number=0):
    return mx.cpu(FIRST + number)


def is_simulated(ctx):
    return ctx.device_typeid == 1 and ctx.device_id >= FIRST


@contextmanager
def borrowed(handles):
    """Wraps C handles in NDArrays that do not free them."""
    arrays = [nd.NDArray(ctypes.c_void_p(getattr(h, "value", h))) for h in handles]
    try:
        yield arrays
    finally:
        for array in arrays:
            array.handle = None


class Device:
    """A context manager in which MXNet appears to have `count` GPUs."""

    def __init__(self, count=2):
        self.count, self.is_watching = count, False
        self.symbols, self.emulations = {}, {}
        #: If false, graphs hold float32 wherever they ask for float16. They must then give stock's
        #: results almost exactly, which shows a wrong rewrite that rounding errors would hide.
        self.rounds = True
        #: Counts the operators in the graphs that it has run, by name.
        self.in_graphs = Counter()

    def __enter__(self):
        self.stack = stack = ExitStack()
        names = mx.Context.devtype2str
        for owner, name, value in [
            (mx, "gpu", gpu),
            (mx.context, "gpu", gpu),
            (mx.context, "num_gpus", lambda: self.count),
            (
                mx.Context,
                "device_type",
                property(lambda ctx: "gpu" if is_simulated(ctx) else names[ctx.device_typeid]),
            ),
            (mx.Context, "__str__", lambda ctx: f"{names[ctx.device_typeid]}({ctx.device_id})"),
            (self_check, "refusal", lambda *_: None),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        patches = [
            Patch(_LIB, "MXImperativeInvokeEx", self._watched(self._operator)),
            Patch(_LIB, "MXInvokeCachedOpEx", self._watched(self._graph)),
            Patch(nd.CachedOp, "__init__", self._watched(self._new_graph)),
        ]
        stack.enter_context(Hold(Patches(), patches))
        self.is_watching = True
        return self

    def __exit__(self, *error):
        self.is_watching = False
        self.stack.close()

    def _watched(self, hook):
        """Wraps `hook`, so that the MXNet calls which it makes itself are not intercepted."""

        def around(original, *args, **kwargs):
            if not self.is_watching:
                return original(*args, **kwargs)
            self.is_watching = False
            try:
                return hook(original, *args, **kwargs)
            finally:
                self.is_watching = True

        return around

    def _operator(self, original, handle, count, handles, out_count, outs, *rest):
        op, (size, keys, values, stypes) = name_of_handle(handle.value), rest
        with borrowed(handles[: count.value]) as inputs:
            if not (inputs and is_simulated(inputs[0].context)):
                return original(handle, count, handles, out_count, outs, *rest)
            if op == "norm":  # drop NaNs, as MXNet's GPU reduction sometimes does
                x = inputs[0].tostype("default") if inputs[0].stype != "default" else inputs[0]
                inputs = [invoke("where", [invoke("_equal", [x, x]), x, invoke("zeros_like", [x])])]
            elif op in WIDE | {"multi_sum_sq"} and dtype_of(inputs[0]) == "float16":
                inputs = [invoke("Cast", [x], dtype="float32") for x in inputs]
                if op in WIDE:
                    attrs = {keys[i].decode(): values[i].decode() for i in range(size.value)}
                    inputs = [invoke(op, inputs, **attrs)]
                    handle, size = ctypes.c_void_p(operator_handle("Cast")), ctypes.c_int(1)
                    keys, values = (mx.base.c_str_array([word]) for word in ("dtype", "float16"))
            count, handles = ctypes.c_int(len(inputs)), mx.base.c_handle_array(inputs)
            return original(handle, count, handles, out_count, outs, size, keys, values, stypes)

    def _new_graph(self, original, cached_op, symbol, flags=(), **options):
        original(cached_op, symbol, flags, **options)
        self.symbols[cached_op.handle.value] = symbol, flags

    def _graph(self, original, handle, count, handles, *rest):
        with borrowed(handles[: count.value]) as inputs:
            if not any(is_simulated(x.context) for x in inputs):
                return original(handle, count, handles, *rest)
            symbol, flags = self.symbols[handle.value]
            described = tuple((dtype_of(x), x.shape) for x in inputs)
        key = id(symbol), described, self.rounds, autograd.is_training()
        if key not in self.emulations:
            self.emulations[key] = *_emulation(symbol, flags, described, self.rounds), symbol
        cached_op, ops, _ = self.emulations[key]
        self.in_graphs.update(ops)
        return original(cached_op.handle, count, handles, *rest)


def _with_stock_batch_norms(document):
    """Rewrites each call of our cuDNN operator as stock operators in float32."""
    entries, new = [], {}

    def add(op, *inputs, **attrs):
        entries.append({"op": op, "name": f"{op}{len(entries)}", "attrs": attrs, "inputs": inputs})
        return [len(entries) - 1, 0, 0]

    for index, entry in enumerate(document["nodes"]):
        inputs = [[new[i], slot, 0] for i, slot, *_ in entry["inputs"]]
        if entry["op"] != library.OPERATOR:
            entries.append({**entry, "inputs": inputs})
        else:
            x, *vectors = inputs[:5]
            variant, settings = entry["attrs"].pop("variant"), entry["attrs"]
            settings["use_global_stats"] = str(variant == library.INFERENCE)
            x = add("Cast", x, dtype="float32")
            y = add("BatchNorm", x, *vectors, axis="3", fix_gamma="False", **settings)
            if variant == library.ADD_RELU:
                y = add("elemwise_add", y, add("Cast", inputs[5], dtype="float32"))
            has_relu = variant in (library.RELU, library.ADD_RELU)
            add("Cast", add("relu", y) if has_relu else y, dtype="float16")
        new[index] = len(entries) - 1
    return symbols.load(entries, [[new[i], slot, 0] for i, slot, *_ in document["heads"]])


def _in_float32(text):
    return text.replace('"dtype": "float16"', '"dtype": "float32"')


def _emulation(symbol, flags, described, rounds):
    """Returns a CachedOp with which a CPU can run `symbol`, and the names of its operators."""
    names, document = symbol.list_inputs(), json.loads(symbol.tojson(remove_amp_cast=False))
    sources = {name: Source(*each, Role.INPUT) for name, each in zip(names, described, strict=True)}
    text = _with_stock_batch_norms(document).tojson(remove_amp_cast=False)
    graph, _ = symbols.read_document(json.loads(text if rounds else _in_float32(text)), sources)
    measures = measure(graph)

    def cast(value, dtype):
        return derive("Cast", [value]).node.replace(attrs={"dtype": dtype}).results[0]

    def rule(node, inputs):
        if node.op == "BatchNorm" and not (autograd.is_training() or node.attr("use_global_stats")):
            # cuDNN's gradient is wrong in this mode, and a CPU's is right. So this one gives zeros.
            y, *statistics = node.replace(inputs=inputs).results
            return [derive("BlockGrad", [y]), *statistics]
        if node.op not in WIDE or measures[node.inputs[0]][0] != "float16":
            return None
        results = node.replace(inputs=[cast(value, "float32") for value in inputs]).results
        return [cast(value, "float16") for value in results]

    runnable = symbols.write(avoid_cpu_faults(graph.rewrite(rule)))
    assert runnable.list_inputs() == names
    cached_op = nd.CachedOp.__new__(nd.CachedOp)
    _cached_op_init(cached_op, runnable, flags)
    return cached_op, [entry["op"] for entry in document["nodes"]]


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    with Device() as device:
        try:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        finally:
            print(f"simulated device: {device.in_graphs['amp_cast']} casts in graphs")
