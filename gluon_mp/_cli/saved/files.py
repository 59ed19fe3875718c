"""Finds and reads a `-symbol.json` and a `.params` file. A bad one raises an `InputError`."""

import glob
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import mxnet as mx
from mxnet import nd

from ..._arrays.casts import widened
from ..._compiler.exported import plain
from ..._dtypes import NAMES
from ..._mxnet.registry import operator_symbol, registered_name, symbol_json
from ..._warnings import few
from ..errors import InputError, last_line

#: A symbol holds no weights. That of BERT-large takes under 1 MiB.
MOST_JSON_BYTES = 128 * 2**20
#: An attribute such as "(3L, 3L)", as MXNet saved it under Python 2.
_PYTHON_2_TUPLE = re.compile(r'"[(\[][-\d, L]+[)\]]"')
#: How a symbol's file records MXNet 1.0.0.
_VERSION_1 = 10000
#: The file that marks a folder as a training run of the recipes.
_RUN_ARGUMENTS = "args.json"
_ENDING = re.compile(r"([-_]symbol)?\.json$|(-\d+)?\.params$", re.IGNORECASE)


def symbol_file(path: Path) -> Path | None:
    """The symbol's file, given itself, its `.params`, their prefix, or a folder with one model.

    It returns None for anything else, such as a run's folder or one of its files.
    """
    if path.is_dir():
        found = [file for file in path.glob("*.json") if file.stem.lower().endswith("symbol")]
        return found[0] if len(found) == 1 and not (path / _RUN_ARGUMENTS).exists() else None
    if path.suffix.lower() == ".json" and path.name != _RUN_ARGUMENTS:
        return path
    is_params = path.suffix.lower() == ".params"
    if is_params and not re.search(r"-\d+$", path.stem) and (path.parent / _RUN_ARGUMENTS).exists():
        return None  # a run's own weights, such as final.params
    prefix = _ENDING.sub("", path.name)
    names = (f"{prefix}{end}.json" for end in ("-symbol", "_symbol", ""))
    beside = (path.parent / name for name in names if is_params or not path.exists())
    return next((file for file in beside if file.is_file()), None)


def require_symbol_file(path: Path) -> Path:
    """`symbol_file`, or an `InputError` that says why `path` is not a saved model."""
    if file := symbol_file(path):
        return file
    if not path.exists():
        raise InputError(f"there is no {path}, and no {path}-symbol.json")
    if path.is_dir() and (files := sorted(map(str, path.glob("*symbol.json")))):
        raise InputError(f"{path} holds {few(files)}; give the one that you mean")
    if path.suffix.lower() == ".params" or (path / _RUN_ARGUMENTS).exists():
        raise InputError(
            f"{path} holds weights without their graph. Write both with net.export(PREFIX), or "
            "for a run with `gluon-mp export RUN --output PREFIX`, and give PREFIX-symbol.json"
        )
    raise InputError(f"{path} is not a model that MXNet has saved; give a MODEL-symbol.json")


def shape_semantics(path: Path) -> AbstractContextManager[None]:
    """The scope in which to load and run a model. One saved in NumPy mode needs NumPy's shapes."""
    file = symbol_file(path)
    is_readable = file is not None and file.is_file() and file.stat().st_size <= MOST_JSON_BYTES
    return mx.util.np_shape(bool(file and is_readable and b'"is_np_shape"' in file.read_bytes()))


def find_params(graph_file: Path, notes: list[str]) -> Path:
    """The parameters of the highest epoch beside a symbol's file."""
    prefix, epochs = _ENDING.sub("", graph_file.name), {}
    for file in graph_file.parent.glob(f"{glob.escape(prefix)}*"):
        if match := re.fullmatch(r"(-(\d+))?\.params", file.name[len(prefix) :], re.IGNORECASE):
            epochs[int(match[2] or -1)] = file
    if not epochs:
        raise InputError(
            f"there is no {prefix}-NNNN.params beside {graph_file}; name the file with --params"
        )
    last = epochs[max(epochs)]
    if len(epochs) > 1:
        notes.append(f"Using {last}, the last of {len(epochs)} epochs; --params picks another.")
    return last


def read_symbol(file: Path, may_cut: bool) -> mx.sym.Symbol:
    """Reads a symbol, and makes any 16-bit dtype in it float32.

    If it has operators that MXNet lacks and `may_cut` is true, it returns the part before those.
    """
    if not file.is_file():
        raise InputError(f"{file} is not a file; give a model's MODEL-symbol.json")
    if (size := file.stat().st_size) > MOST_JSON_BYTES:
        raise InputError(
            f"{file} has {size / 2**20:.0f} MiB, and a symbol may have {MOST_JSON_BYTES >> 20}; "
            "give a model's MODEL-symbol.json"
        )
    try:
        document = json.loads(file.read_bytes())
        if unknown := sorted(set(_unknown_operators(document))):
            layers = _cut_before_unknown(document)
            if not (may_cut and layers):
                remedy = f". --layer takes the part before them, such as {few(layers[-3:])}"
                raise InputError(
                    f"{file} uses operators that MXNet 1.9.1 lacks: {', '.join(unknown)}"
                    + (remedy if layers else "")
                )
        if document.get("attrs", {}).get("mxnet_version", [0])[-1] >= _VERSION_1:
            _check_nodes(document)  # MXNet upgrades the nodes of older files as it loads them
        text = _PYTHON_2_TUPLE.sub(lambda x: x[0].replace("L", ""), symbol_json(document))
        return plain(mx.sym.load_json(text))
    except mx.MXNetError as error:
        raise InputError(f"MXNet cannot load {file} ({last_line(error)})") from error
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else last_line(error)
        raise InputError(f"{file} is damaged, or is not an MXNet symbol ({cause})") from error


def _unknown_operators(graph: Any) -> Iterator[str]:
    """Yields the operators that MXNet lacks. It checks the links too: a bad one can crash MXNet."""
    nodes = graph["nodes"]
    if not graph["heads"]:
        raise ValueError("it has no output")
    links = [*enumerate(node["inputs"] for node in nodes), (len(nodes), graph["heads"])]
    links.append((len(nodes), [[index] for index in graph["arg_nodes"]]))
    for position, edges in links:
        if not all(0 <= edge[0] < position for edge in edges):
            raise ValueError("a node reads one that does not come before it")
    for node in nodes:
        yield from _unknown_in(node)


def _unknown_in(node: Any) -> Iterator[str]:
    if node["op"] == "Custom":  # its code is in the user's program, and not in the file
        attrs = node.get("attrs") or node.get("attr") or node["param"]  # as each version has it
        yield f"{attrs['op_type']} (a CustomOp)"
    elif node["op"] != "null" and not registered_name(node["op"]):
        yield node["op"]
    for subgraph in node.get("subgraphs", ()):
        yield from _unknown_operators(subgraph)


def _cut_before_unknown(graph: Any) -> list[str]:
    """Removes unknown operators and all that depends on them. Returns the layers that are left."""
    nodes, removed = graph["nodes"], set[int]()
    for position, node in enumerate(nodes):
        if any(_unknown_in(node)) or any(source in removed for source, *_ in node["inputs"]):
            removed.add(position)
            nodes[position] = {"op": "null", "name": node["name"], "inputs": []}
    layers = [position for position, node in enumerate(nodes) if node["op"] != "null"]
    graph["heads"] = [[position, 0, 0] for position in layers]
    graph.pop("node_row_ptr", None)  # optional, and now out of date
    return [nodes[position]["name"] for position in layers]


def _check_nodes(graph: Any) -> None:
    """Checks each node's number of inputs and outputs. MXNet crashes if either is wrong."""
    counts: list[float] = []

    def check_edges(edges: Any) -> None:
        if not all(0 <= index < counts[source] for source, index, *_ in edges):
            raise ValueError("it reads an output that its node does not have")

    for node in graph["nodes"]:
        op, edges, attrs = node["op"], node["inputs"], node.get("attrs", {})
        check_edges(edges)
        if op == "null":
            if int(attrs.get("__dtype__", -1)) not in (-1, *NAMES):
                raise ValueError(f"{node['name']} has an unknown dtype")
            counts.append(1)
        elif "subgraphs" in node:  # it cannot be built alone
            counts.append(math.inf)
        elif (alone := operator_symbol(op, attrs, len(edges), "alone")) is None:
            raise ValueError(f"{op} does not take the inputs or attributes of {node['name']}")
        else:
            counts.append(len(alone.list_outputs()))
    check_edges(graph["heads"])


def read_params(file: Path) -> dict[str, nd.NDArray]:
    """Reads parameters by their names in the symbol. All become dense, and 16-bit ones float32."""
    if not file.is_file():
        raise InputError(f"{file} is not a file; give --params a .params file")
    try:
        loaded = nd.load(str(file))
    except mx.MXNetError as error:
        raise InputError(
            f"{file} is cut short or damaged, or is not MXNet's ({last_line(error)})"
        ) from error
    if loaded and not isinstance(loaded, dict):
        raise InputError(f"{file} holds arrays without names; give --params a model's parameters")
    return {
        re.sub("^(arg|aux):", "", name): widened(
            x if x.stype == "default" else x.tostype("default")
        )
        for name, x in dict(loaded).items()
    }


def check_declared_shapes(
    symbol: mx.sym.Symbol, params: Mapping[str, nd.NDArray], file: Path
) -> None:
    """Compares each parameter with the shape that Gluon has written into the symbol, if any."""
    attrs = symbol.attr_dict()
    for name, value in params.items():
        sizes = re.findall(r"-?\d+", attrs.get(name, {}).get("__shape__", ""))
        declared = tuple(map(int, sizes)) or value.shape
        if len(declared) != value.ndim or any(
            0 < size != actual for size, actual in zip(declared, value.shape, strict=True)
        ):
            raise InputError(
                f"{name} has the shape {value.shape} in {file}, and {declared} in the "
                "symbol; give --params the file that was saved with it"
            )
