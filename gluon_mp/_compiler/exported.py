"""Makes graphs that stock MXNet can load: plain float32 ones, and mixed ones of stock operators."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import mxnet as mx

from .._dtypes import CODES, FLOAT16, FLOAT32, HALVES, NAMES
from .._ir.annotations import EDGE, EXCLUDED, SCOPE
from .._ir.graph import VARIABLE, Graph, Node, Replacement, Role, Source
from .._mxnet.registry import document_without_casts, symbol_json
from .._ops import definition
from .._ops.dtype_rules import Setting, in_fp32
from .._policy.levels import Policy
from .backends import GPU, PORTABLE, STOCK_BF16, Target
from .pipeline import lower, plan
from .symbol_io import symbols


class Recipe(NamedTuple):
    """The options for a mixed graph."""

    policy: Policy
    #: Whether to emulate 16 bits in float32, for machines where stock has no 16-bit kernels.
    portable: bool
    #: The names of nodes that stay float32.
    excluded: Collection[str] = ()


def mixed(symbol: mx.sym.Symbol, sources: Mapping[str, Source], recipe: Recipe) -> mx.sym.Symbol:
    """Compiles a symbol for export, with the back end that the recipe calls for."""
    return symbols.write(lower(*planned(symbol, sources, recipe)))


def planned(
    symbol: mx.sym.Symbol, sources: Mapping[str, Source], recipe: Recipe
) -> tuple[Graph, Target]:
    backend = PORTABLE if recipe.portable else GPU if recipe.policy.dtype == FLOAT16 else STOCK_BF16
    policy = replace(recipe.policy, channels_last=False)  # the layout pass needs to know ranks
    setting = Setting(policy, on_gpu=backend is GPU, has_wide_sums=recipe.portable)
    target = Target(setting, backend, training=False, is_exported=True)
    return plan(exclude(symbols.read(symbol, sources)[0], recipe.excluded), target), target


def plain(symbol: mx.sym.Symbol) -> mx.sym.Symbol:
    """`symbol` with float32 in place of every 16-bit dtype, and without gluon_mp's attributes."""
    document = document_without_casts(symbol)
    for entry in symbols.entries_in([document]):
        attrs = in_fp32(entry.get("attrs", {}))
        if NAMES.get(int(attrs.get("__dtype__", 0))) in HALVES:
            attrs["__dtype__"] = str(CODES[FLOAT32])
        entry["attrs"] = {key: value for key, value in attrs.items() if key not in (SCOPE, EDGE)}
    return mx.sym.load_json(symbol_json(document))


def is_quantized(symbol: mx.sym.Symbol) -> bool:
    """Whether stock has quantized a model. Its int8 kernels are faster than 16 bits would be."""
    return any(
        definition(entry["op"]).is_quantized
        # oneDNN's fused operators have one name for their float32 and their int8 form.
        or entry.get("attrs", {}).get("quantized", "").lower() in ("true", "1")
        for entry in symbols.entries_in([document_without_casts(symbol)])
    )


def text_of(symbol: mx.sym.Symbol) -> str:
    """A key that is equal for a symbol and its copies, and differs for any other symbol."""
    document = json.loads(symbol.tojson(remove_amp_cast=False))
    return json.dumps([document["nodes"], document["heads"]], sort_keys=True)


def exclude(graph: Graph, names: Collection[str]) -> Graph:
    """Annotates the nodes with these names, so that they stay float32."""
    if unknown := set(names) - {node.name for node in graph.nodes}:
        raise ValueError(
            f"excluded_sym_names has {sorted(unknown)}, but the symbol has no such node; "
            "symbol.get_internals() lists them"
        )

    def rewriter(node: Node) -> Replacement:
        is_named = node.name in names and node.op != VARIABLE
        return node.replace(attrs=node.attrs | {EXCLUDED: "1"}) if is_named else None

    return graph.map(rewriter)


def sources_of(
    symbol: mx.sym.Symbol,
    data: Collection[str],
    dtypes: Mapping[str, str],
    guarded: Collection[str] = (),
) -> dict[str, Source]:
    """Describes a symbol's inputs, without shapes. Those not named in `data` are parameters.

    An input's dtype is the one in `dtypes`, or else the one that the symbol declares, or float32.
    """
    fixed = set(symbol.list_auxiliary_states())
    roles = dict.fromkeys(fixed, Role.FROZEN) | dict.fromkeys(guarded, Role.GUARDED)
    # MXNet writes -1 for a dtype that is unknown.
    codes = {name: int(attrs.get("__dtype__", -1)) for name, attrs in symbol.attr_dict().items()}
    declared = {name: NAMES[code] for name, code in codes.items() if code >= 0}
    return {
        name: Source(
            dtypes.get(name) or declared.get(name, FLOAT32),
            None,
            Role.INPUT if name in data else roles.get(name, Role.WEIGHT),
            wants_gradient=name not in data and name not in fixed,
            is_dtype_known=name not in data or name in declared,
        )
        for name in symbol.list_inputs()
    }


def parameters_of(symbol: mx.sym.Symbol, trained: Collection[str]) -> set[str]:
    """The inputs of a Module's symbol that are parameters, and not data.

    Those are what an operator takes as a parameter, and what is trained but is no layer's data.
    """
    nodes = document_without_casts(symbol)["nodes"]
    found, data = set(symbol.list_auxiliary_states()), set[str]()
    for node in nodes:
        op = definition(node["op"])
        names = [nodes[i]["name"] if nodes[i]["op"] == VARIABLE else "" for i, *_ in node["inputs"]]
        found.update(names[1 : 1 + len(op.parameters)])
        data.update(names[:1] if op.parameters or op.is_product else ())
    return (found | (set(trained) - data)) - {""}
