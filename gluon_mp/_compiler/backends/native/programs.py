"""Groups connected native layers into programs. MXNet sees each program as one operator.

Only float32 passes between a program and the rest of the graph. So no stock kernel gets a 16-bit
array, not even the one with which MXNet sums the gradients of a value that is used twice.
"""

from collections import defaultdict
from collections.abc import Sequence

from ...._dtypes import FLOAT32, HALVES
from ...._ir.annotations import ADDS
from ...._ir.graph import CAST, VARIABLE, Graph, Node, Replacement, Value, walk
from ...._native.program import OPERATOR, Exposure, Input, Instruction, operator_attrs
from ...._native.signatures import drops_out, signatures


def group_programs(graph: Graph, is_body: bool = False) -> Graph:
    stages = _stages(graph)
    outputs = _with_float32_boundaries(graph, stages)
    nodes = walk(outputs)
    exported, recomputed = set(outputs), _recomputed(nodes)
    # The new graph has stage 0's program, then the stock nodes that need it, then stage 1's, etc.
    members: dict[tuple[int, bool], list[Node]] = defaultdict(list)
    for node in nodes:
        stage = stages[node] if node.is_native else None
        exported.update(v for v in node.inputs if v.node.is_native and stages[v.node] != stage)
        if stage is None:
            stages[node] = max((stages[value.node] for value in node.inputs), default=-2)
        members[stages[node], not node.is_native].append(node)
    new: dict[Value, Value] = {}
    for (_, is_stock), group in sorted(members.items()):
        rebuilt = [(node, node.results) for node in group if is_stock]
        if not is_stock:
            results = [value for node in group for value in node.results if value in exported]
            rebuilt = [(_program(group, results, outputs, is_body, recomputed), results)]
        for node, results in rebuilt:
            moved = node.replace(inputs=[new[value] for value in node.inputs])
            new.update(zip(results, moved.results, strict=True))
    return Graph([new[value] for value in outputs])


def _stages(graph: Graph) -> dict[Node, int]:
    """Numbers the programs. No stock node may lie on a path between two layers of one program."""
    stages: dict[Node, int] = {}
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        after = [stages[v.node] + (node.is_native and not v.node.is_native) for v in node.inputs]
        stages[node] = max([0 if node.is_native else -1, *after])
        for value in node.inputs:
            readers[value.node].append(node)
    # Put a float32-to-16-bit layer in its first consumer's program, because only float32 may pass
    # between programs.
    for node in reversed(graph.nodes):
        narrows = node.dtype in HALVES and all(value.dtype == FLOAT32 for value in node.inputs)
        if node.is_native and narrows and readers[node]:
            stages[node] = min(stages[reader] for reader in readers[node])
    return stages


def _with_float32_boundaries(graph: Graph, stages: dict[Node, int]) -> list[Value]:
    """Casts each 16-bit value that passes between two programs to float32 and back.

    Returns the new graph's outputs, and adds its native nodes to `stages`.
    """
    # A 16-bit input that several programs read is widened by a program of its own, in stage -1, so
    # that its gradients are summed in float32.
    readers: dict[Value, set[int]] = defaultdict(set)
    for node in graph.nodes:
        for value in node.inputs:
            if value.node.op == VARIABLE and value.is_half and value.node.wants_gradient:
                readers[value].add(stages[node])
    copies: dict[tuple[Value, str, int], Value] = {}

    def copy(value: Value, dtype: str, stage: int) -> Value:
        name, types = f"{value.node.name}_to_{dtype}", [value.type._replace(dtype=dtype)]
        stages[node := Node(CAST, name, [value], types, is_native=True)] = stage
        return Value(node)

    def carry(value: Value, stage: int) -> Value:
        home = stages[value.node] if value.node.is_native else stage
        home = -1 if len(readers.get(value, ())) > 1 else home
        if home != stage:
            for step in (FLOAT32, home), (value.dtype, stage):
                key = value, *step
                value = copies[key] = copies.get(key) or copy(*key)
        return value

    def rewriter(node: Node, inputs: list[Value]) -> Replacement:
        if not node.is_native:
            return None
        inputs = [carry(value, stages[node]) if value.is_half else value for value in inputs]
        if inputs == node.inputs:
            return None
        new = node.replace(inputs=inputs)
        stages[new] = stages[node]
        return new

    outputs: list[Value] = []
    for value in graph.rewrite(rewriter).outputs:
        is_repeated = value in outputs and value.node.is_native  # each output needs its own array
        outputs.append(copy(value, value.dtype, stages[value.node]) if is_repeated else value)
    return outputs


def _recomputed(nodes: list[Node]) -> set[Node]:
    """The layers of the Blocks that were passed to `gluon_mp.recompute`.

    Only a Block's parameters carry that flag, because eager graphs know nothing else about Blocks.
    A layer is in such a Block if its parameters are. One without parameters follows its inputs.
    """
    found = {node for node in nodes if node.source and node.source.is_recomputed}
    # Parameters, and the nodes that are computed from parameters alone, such as a weight's cast.
    weights = {node for node in nodes if node.is_parameter}
    for node in (node for node in nodes if found and node.op != VARIABLE):
        producers = {value.node for value in node.inputs}
        if producers <= weights:
            weights.add(node)
        if found & (producers & weights or producers):
            found.add(node)
    return found


def _program(
    nodes: list[Node],
    outputs: list[Value],
    graph_outputs: Sequence[Value],
    is_body: bool,
    recomputed: set[Node],
) -> Node:
    """The operator that runs `nodes`, and returns their values in `outputs`."""
    inside = set(nodes)
    inputs = list(dict.fromkeys(v for n in nodes for v in n.inputs if v.node not in inside))
    # A loop asks its body to add to its inputs' gradients, and MXNet does not pass that request to
    # the core. If the program takes such an input twice, MXNet inserts a sum that does the adding.
    if is_body:
        inputs += [v for v in inputs if v.node.op == VARIABLE and v.node.wants_gradient]
    number = {v: i for i, v in enumerate([*inputs, *(v for node in nodes for v in node.results)])}
    training = [node for node in nodes if node.wants_gradient and node.attr("batch_statistics")]
    statistics = {number[n.inputs[i]] for n in training for i in signatures()[n.op].updates}

    def instruction(n: Node) -> Instruction:
        attrs = n.attrs | _rereads(n, inside) | ({"recompute": "1"} if n in recomputed else {})
        operands = [number[value] for value in n.inputs]
        return Instruction(n.op, n.name, [t.dtype for t in n.types], operands, attrs)

    attrs = operator_attrs(
        list(map(instruction, nodes)),
        [_as_input(value, value in graph_outputs, is_body) for value in inputs],
        outputs=[number[value] for value in outputs],
        mutated=sorted(statistics),
        random=any(drops_out(node.op, node.attrs) for node in nodes),
    )
    return Node(OPERATOR, f"{nodes[-1].name}_program", inputs, [v.type for v in outputs], attrs)


def _as_input(value: Value, is_output: bool, is_body: bool) -> Input:
    node = value.node
    if node.is_parameter:
        exposure = Exposure.PARAMETER
    elif node.op == VARIABLE:
        exposure = Exposure.RESULT if is_body else Exposure.DATA
    else:
        exposure = Exposure.RESULT if is_output else Exposure.PRIVATE
    return Input(value.dtype, exposure, node.wants_gradient, ADDS in node.attrs)


def _rereads(node: Node, inside: set[Node]) -> dict[str, str]:
    """Lists the operands whose latest values the backward pass must read, as stock's does.

    They are those of the signature's `rereads` that the user can write to: the graph's inputs, seen
    through any casts and transposes that the passes added.
    """

    def is_input(made: Node) -> bool:
        if made not in inside:
            return made.op == VARIABLE
        is_ours = made.op == CAST or (made.op == "transpose" and bool(made.note))
        return is_ours and is_input(made.inputs[0].node)

    positions = signatures()[node.op].rereads
    if node.op == "recurrent" and len(node.inputs) == 5:  # its weights are one vector, as in stock
        positions = (4,)
    found = [str(i) for i in positions if is_input(node.inputs[i].node)]
    return {"rereads": ",".join(found)} if found else {}
