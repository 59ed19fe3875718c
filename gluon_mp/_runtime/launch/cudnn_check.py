"""Decides whether a graph with our channels-last BatchNorm may run on a GPU, at given sizes."""

import functools
from collections.abc import Sequence

from mxnet import Context, nd

from ..._compiler.backends.gpu.cudnn_batch_norm import warn_of_refusal
from ..._compiler.symbol_io import symbols
from ..._ir.graph import Graph
from ..._native.cudnn import self_check
from ..._native.cudnn.library import OPERATOR
from .input_specs import tracked


class CudnnCheck:
    """Asks `self_check` about each such layer, once for each device and set of input shapes.

    The weights' shapes count too, since eager models of the same structure share a graph.
    """

    def __init__(self, lowered: Graph, names: Sequence[str]) -> None:
        """`names` are those of the model's inputs, in order."""
        self._layers = [node for node in lowered.nodes if node.op == OPERATOR]
        if not self._layers:
            return
        graph = Graph([layer.inputs[0] for layer in self._layers])
        self._probe = symbols.write(graph)
        self._positions = {n.name: names.index(n.name) for n in graph.nodes if n.source}
        self._approves = functools.lru_cache(1024)(self._ask)

    def approves(self, arrays: Sequence[nd.NDArray], device: Context) -> bool:
        """True for a graph without that operator. The first refusal for each reason warns."""
        if not self._layers:
            return True
        inputs = (arrays[i] for i in self._positions.values())
        return self._approves(device, *[(tracked(x) or x).shape for x in inputs])

    def _ask(self, device: Context, *shapes: tuple[int, ...]) -> bool:
        if not all(map(all, shapes)):  # cuDNN takes no empty batch
            return False
        known = dict(zip(self._positions, shapes, strict=True))
        for layer, shape in zip(self._layers, self._probe.infer_shape(**known)[1], strict=True):
            if reason := self_check.refusal(device, layer.attrs["variant"], shape):
                warn_of_refusal(reason)
                return False
        return True
