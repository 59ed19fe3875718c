"""What a Block is made of."""

import json
from collections.abc import Iterator
from enum import Enum, auto

from mxnet import gluon
from mxnet.gluon import Block, Parameter, nn

_NORM_OPERATORS = ("BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm")


class Role(Enum):
    WEIGHT = auto()
    NORM = auto()
    #: Running statistics and constants, such as anchors, which 16 bits would spoil.
    FIXED = auto()


def descendants(block: Block) -> Iterator[Block]:
    yield block
    for child in block._children.values():
        yield from descendants(child)


def has_convolution(block: Block) -> bool:
    return any(isinstance(child, nn.conv_layers._Conv) for child in descendants(block))


def is_hybridized(block: Block) -> bool:
    return isinstance(block, gluon.SymbolBlock) or getattr(block, "_active", False)


def parameter_roles(block: Block) -> dict[Parameter, Role]:
    norms: set[str] = set()
    fixed: set[str] = set()
    for child in descendants(block):
        if any("Norm" in kind.__name__ for kind in type(child).__mro__):
            norms.update(param.name for param in child._reg_params.values())
        if isinstance(child, gluon.SymbolBlock):
            symbol = child._cached_graph[1]
            fixed.update(symbol.list_auxiliary_states())
            nodes = json.loads(symbol.tojson())["nodes"]
            for node in nodes:
                if any(op in node["op"] for op in _NORM_OPERATORS):
                    norms.update(nodes[index]["name"] for index, *_ in node["inputs"][1:])

    def role(param: Parameter) -> Role:
        is_statistic = param.name in fixed or "running_" in param.name
        if is_statistic or isinstance(param, gluon.Constant):
            return Role.FIXED
        return Role.NORM if param.name in norms else Role.WEIGHT

    return {param: role(param) for param in block.collect_params().values()}
