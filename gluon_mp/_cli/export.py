"""Converts a model that MXNet has saved, or a trained run, to ONNX. A run can also be written as
MXNet's symbol and parameters. The result is float32, and is checked before it is written."""

import argparse
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from .. import __version__
from .._export.stock_model import TOLERANCE, Draw, StockModel, largest_error
from . import plugins, saved
from .errors import InputError, last_line, reported
from .outputs import Outputs, add_overwrite_flag, write_params

_MXNET_ENDINGS = re.compile(r"(-symbol)?\.json$|(-0000)?\.params$")


class _Source(NamedTuple):
    model: StockModel
    draw: Draw
    output_names: list[str]
    metadata: Mapping[str, Any]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gluon-mp export", description=__doc__)
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=Path,
        help="a MODEL-symbol.json; a run's folder, for its final weights; or a file in a run, such "
        "as best.params",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        help="NAME.onnx; or NAME, for NAME-symbol.json, NAME-0000.params and NAME-meta.json",
    )
    saved.add_flags(parser)
    add_overwrite_flag(parser)
    return parser


def _open(args: argparse.Namespace) -> _Source:
    if saved.symbol_file(args.model) or args.input or args.params or args.layer:
        found = saved.load(args.model, args)
        for note in found.notes:
            print(note)
        source, file = _Source(found.model, found.draw, found.output_names, {}), found.params_file
    else:
        run = plugins.load_run(args.model)
        source, file = _source_of(run), run.file
    if any(np.isnan(y).any() for y in source.model(source.model.inputs)):
        raise InputError(f"with {file} the model's outputs are not finite, so it cannot be checked")
    return source


def _source_of(run: plugins.ExportSource) -> _Source:
    """The graph of a run's model, from the input `data` to its first output."""
    outputs, rng = run.net(mx.sym.var("data")), np.random.default_rng(0)
    symbol = outputs[0] if isinstance(outputs, list | tuple) else outputs
    used = set(symbol.list_inputs())
    params = {name: p.data() for name, p in run.net.collect_params().items() if name in used}
    model = StockModel(symbol, params, {"data": run.sample_input(1, rng)})
    return _Source(
        model, lambda _, shape: run.sample_input(shape[0], rng), ["logits"], run.metadata
    )


def _write_onnx(source: _Source, outputs: Outputs, names: list[str]) -> str:
    try:
        from .._export import to_onnx
    except ImportError as error:
        raise InputError(f"ONNX needs `pip install onnx onnxruntime` ({error})") from error
    # Nodes that were named alike give outputs the same name, which ONNX forbids.
    taken = [*source.model.inputs, *source.model.params, *source.output_names]
    unique = [x if taken.count(x) == 1 else f"{x}_{i}" for i, x in enumerate(source.output_names)]
    with reported(to_onnx.ExportError):
        proved = to_onnx.convert(source.model, unique, source.draw)
    proved.proto.producer_version = __version__
    for key, value in source.metadata.items():
        proved.proto.metadata_props.add(key=key, value=json.dumps(value))
    with outputs.writing(names[0]) as scratch:
        scratch.write_bytes(proved.proto.SerializeToString())
    batch = f"It takes {'any' if proved.has_free_batch else 'only the given'} batch size"
    if proved.reordered_by:
        return (
            f"{batch}. In ONNX Runtime each operator is within {proved.error:.0e} of MXNet's, and "
            f"scores that are nearly tied change places in {proved.reordered_by}."
        )
    return f"{batch}. In ONNX Runtime its outputs are within {proved.error:.0e} of MXNet's."


def _write_mxnet(source: _Source, outputs: Outputs, names: list[str]) -> str:
    model, states = source.model, set(source.model.symbol.list_auxiliary_states())
    arrays = {f"{'aux' if k in states else 'arg'}:{k}": v for k, v in model.params.items()}
    with ExitStack() as unfinished:  # rename the files only after all are checked
        weights = unfinished.enter_context(outputs.writing(names[1]))
        write_params(weights, partial(mx.nd.save, data=arrays))
        graph = unfinished.enter_context(outputs.writing(names[0]))
        graph.write_text(model.symbol.tojson(), encoding="utf-8")
        notes = unfinished.enter_context(outputs.writing(names[2]))
        notes.write_text(json.dumps(dict(source.metadata), indent=2) + "\n")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Cannot decide type")  # Gluon then assumes float32
            loaded = mx.gluon.SymbolBlock.imports(str(graph), list(model.inputs), str(weights))
        results = loaded(*(mx.nd.array(x, dtype=x.dtype) for x in model.inputs.values()))
        actual = [y.asnumpy() for y in (results if isinstance(results, list) else [results])]
        error = max(map(largest_error, actual, model(model.inputs)))
        if error > TOLERANCE:
            raise InputError(
                f"when the export is loaded again its outputs differ by {error:.2g} of their size, "
                "so nothing was written"
            )
    return f"Its outputs are within {error:.0e} of the model's."


def main(argv: Sequence[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    suffix = args.output.suffix.lower()
    if suffix[1:].isalpha() and suffix not in (".onnx", ".json", ".params"):
        parser.error(f"--output cannot be a {suffix} file; give NAME.onnx, or NAME for MXNet's")
    with reported(OSError), saved.shape_semantics(args.model):
        if args.output.is_dir():
            raise InputError(f"{args.output} is a folder; give a name in it, such as model.onnx")
        write, names = _write_onnx, [args.output.name]
        if suffix != ".onnx":
            prefix = _MXNET_ENDINGS.sub("", args.output.name)
            ends = ("symbol.json", "0000.params", "meta.json")
            write, names = _write_mxnet, [f"{prefix}-{end}" for end in ends]
        outputs = Outputs(args.output.parent, "export", args.overwrite)
        outputs.check(names)
        try:
            result = write(_open(args), outputs, names)
        except mx.MXNetError as error:
            raise InputError(f"MXNet cannot run the model ({last_line(error)})") from error
        print(f"Wrote {', '.join(str(outputs.folder / name) for name in names)}. {result}")
