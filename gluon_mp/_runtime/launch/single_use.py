"""Finds the recorded graphs that allow only one backward pass, even with `retain_graph=True`.

Automatic loss scaling repeats a backward pass that overflowed, and must not repeat these. MXNet's
`foreach`, `while_loop` and `cond` free their saved values in their backward pass, and cuDNN's RNN
overwrites its own.
"""

from collections import deque
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from mxnet import nd

from ..._ir.graph import Graph
from ..._mxnet.arrays import is_gpu, node_name_of
from ..._mxnet.backward_passes import results_under

#: The autograd nodes of recent launches with such an operator. It is bounded because nothing says
#: when MXNet frees a node; a backward pass follows its forward pass within far fewer launches.
_node_names: deque[bytes] = deque(maxlen=1 << 14)
#: Whether a graph's backward pass goes through control flow, and whether through an RNN.
_kinds: WeakKeyDictionary[Graph, tuple[bool, bool]] = WeakKeyDictionary()


def note(planned: Graph, results: Sequence[nd.NDArray]) -> None:
    """Remembers a recorded launch if its graph has such an operator."""
    if planned not in _kinds:
        nodes = [node for node in planned.nodes if node.wants_gradient]
        _kinds[planned] = any(x.subgraphs for x in nodes), any(x.op == "RNN" for x in nodes)
    has_control_flow, has_rnn = _kinds[planned]
    if has_control_flow or (has_rnn and is_gpu(results[0].context)):
        _node_names.extend(set(map(node_name_of, results)))


def note_unknown(results: nd.NDArray | Sequence[nd.NDArray]) -> None:
    """Remembers a recorded graph that we have not compiled, since it may have such an operator."""
    _node_names.extend(
        set(map(node_name_of, [results] if isinstance(results, nd.NDArray) else results))
    )


def is_under(heads: Sequence[nd.NDArray]) -> bool:
    """Whether a backward pass from `heads` could not be repeated."""
    on_gpu = any(is_gpu(head.context) for head in heads)
    if not (_node_names or on_gpu):
        return False
    results = results_under(heads)
    # An eager RNN may have gone straight to stock, without a launch.
    return (on_gpu and b"RNN" in results.values()) or not results.keys().isdisjoint(
        list(_node_names)
    )
