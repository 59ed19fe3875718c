"""Opens a model that stock MXNet has saved, for `gluon-mp check` and `gluon-mp export`."""

import argparse
from pathlib import Path
from typing import NamedTuple

import mxnet as mx

from ..._compiler.exported import is_quantized, parameters_of
from ..._export.stock_model import Draw, StockModel
from ..._warnings import few
from ..errors import InputError, last_line
from . import files, inputs, outputs
from .files import shape_semantics, symbol_file

__all__ = ["SavedModel", "add_flags", "load", "shape_semantics", "symbol_file"]


class SavedModel(NamedTuple):
    model: StockModel
    draw: Draw
    symbol_file: Path
    params_file: Path
    #: The names of the outputs that were kept, as the file's own symbol has them.
    output_names: list[str]
    #: Whether outputs were dropped or chosen, or loss heads replaced.
    is_cut: bool
    #: What the user should know about how the files were read.
    notes: list[str]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME:SHAPE",
        help="an input of the model, as data:1,3,224,224 for random values or data:FILE.npy for "
        "real ones; repeat it for each input",
    )
    parser.add_argument(
        "--params",
        type=Path,
        metavar="FILE",
        help="the parameters; by default the MODEL-NNNN.params of the highest epoch",
    )
    parser.add_argument(
        "--layer",
        action="append",
        default=[],
        metavar="NAME",
        help="use this layer's output, such as fc1, in place of the model's; it can be repeated",
    )


def load(path: Path, args: argparse.Namespace) -> SavedModel:
    """Reads the files and makes the sample input. `args` holds the flags of `add_flags`.

    Call this, and run the model, inside `shape_semantics(path)`.
    """
    graph_file = files.require_symbol_file(path)
    notes: list[str] = []
    symbol = files.read_symbol(graph_file, may_cut=bool(args.layer))
    named = args.params or (path if path.suffix.lower() == ".params" else None)
    params_file = named or files.find_params(graph_file, notes)
    params = files.read_params(params_file)
    _require_params(symbol, set(params), params_file, graph_file, args.input)
    free = [name for name in symbol.list_inputs() if name not in params]
    given = inputs.parse(args.input, free, list(params))
    labels = {name for name in free if "label" in name.lower() and name not in given}
    kept, names = outputs.for_inference(symbol, args.layer, labels, notes)
    params = {name: params[name] for name in kept.list_inputs() if name in params}
    files.check_declared_shapes(kept, params, params_file)
    try:
        values, draw = inputs.make(kept, params, given, notes)
    except mx.MXNetError as error:
        shapes = " and ".join(f"{name} of shape {x.shape}" for name, x in given.items())
        cause = " ".join(last_line(error).split())
        raise InputError(
            f"the model does not run on {shapes} with the parameters in {params_file} ({cause}); "
            "check --input and --params"
        ) from error
    if is_quantized(kept):
        notes.append("Stock has quantized this model to int8, so gluon_mp leaves it as it is.")
    is_cut = bool(args.layer) or kept.tojson() != symbol.tojson()
    model = StockModel(kept, params, values)
    return SavedModel(model, draw, graph_file, params_file, names, is_cut, notes)


def _require_params(
    symbol: mx.sym.Symbol, found: set[str], file: Path, graph_file: Path, flags: list[str]
) -> None:
    """Refuses a file that lacks the weights of some layer, which would pass for inputs."""
    given = {inputs.split(flag)[0] for flag in flags}
    missing = sorted(parameters_of(symbol, ()) - found - given)
    if missing and found.isdisjoint(symbol.list_inputs()):
        raise InputError(
            f"{file} has none of the parameters of {graph_file}: it holds {few(sorted(found))}. "
            "Give --params the file that export() or save_checkpoint() wrote with that symbol"
        )
    if missing:
        raise InputError(
            f"{file} lacks {few(missing)}, which {graph_file} needs; give its own file to --params"
        )
