"""Runs a model that MXNet has saved in float32 and in mixed precision, on the CPU, and compares
their outputs, speed and memory."""

import argparse
import math
import multiprocessing
import re
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet import nd

from .. import amp
from .._dtypes import BFLOAT16, HALVES, name_of
from .._export.stock_model import RANKING_OPS, StockModel, as_block
from .._inspect.comparison import relative_error
from . import flags, precision_report, saved
from .errors import InputError, last_line, reported

#: Each side is timed for about this many seconds, and for at least this many calls.
_SECONDS, _LEAST_CALLS = 1.0, 3
#: Operators whose result jumps when their input changes slightly, besides the ranking ones.
_JUMPS = re.compile(r"_(greater|lesser|equal|not_equal)|^(floor|ceil|round|sign)$")


class _Measurement(NamedTuple):
    outputs: list[np.ndarray]
    #: For a model that ranks scores: the last values that no threshold or ranking has touched.
    scores: list[np.ndarray]
    seconds: float
    peak_bytes: int
    used_16_bits: bool
    #: What ran in which precision, and any warnings.
    remarks: list[str]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gluon-mp check", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL-symbol.json", type=Path, help="from export() or save_checkpoint()")
    saved.add_flags(parser)
    add("--target-dtype", metavar="DTYPE", default=BFLOAT16, help="bfloat16 (default) or float16")
    flags.add_precision_flags(parser)
    add(
        "--tolerance",
        type=float,
        default=0.02,
        help="the status is 0 if no output has a larger relative L2 error; 0.02 by default",
    )
    return parser


def _init_arguments(args: argparse.Namespace) -> dict[str, Any]:
    try:
        dtype = name_of(args.target_dtype)
    except ValueError as error:
        raise InputError(str(error)) from error
    if dtype not in HALVES:
        raise InputError(f"--target-dtype must be bfloat16 or float16, not {dtype}")
    if not 0 < args.tolerance < math.inf:
        raise InputError(f"--tolerance must be a positive number, not {args.tolerance}")
    return {"target_dtype": dtype, "layout_optimization": True, **flags.init_arguments(args)}


def _peak_bytes() -> int:
    """The most memory that this process has held. `getrusage` would count its parent's too."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def _measure(args: argparse.Namespace, init: dict[str, Any] | None, budget: float) -> _Measurement:
    """Serves the model in this process: as stock does, or under `amp.init(**init)`."""
    with saved.shape_semantics(args.model), warnings.catch_warnings(record=True) as caught:
        if init:
            amp.init(**init)
        found = saved.load(args.model, args)
        model = found.model
        # A frozen layer may get another precision, so the parameters must be as in the lines that
        # serve the model: `SymbolBlock.imports` makes them trainable, and a bound Module does not.
        trained = () if found.is_cut else model.symbol.list_arguments()
        inputs = [nd.array(x, dtype=x.dtype) for x in model.inputs.values()]
        net = as_block(model.symbol, list(model.inputs), model.params, trained)
        smooth = _before_ranking(model)
        input_names = list(model.inputs)
        del found, model  # so that only the Block's copy of the parameters counts
        nd.waitall()
        with suppress(OSError):  # reset the peak, which loading has raised alike on both sides
            Path("/proc/self/clear_refs").write_text("5")

        def call(block: mx.gluon.Block) -> list[np.ndarray]:
            results = block(*inputs)
            return [y.asnumpy() for y in (results if isinstance(results, list) else [results])]

        outputs = call(net)  # the first call compiles the model
        seconds: list[float] = []
        while len(seconds) < _LEAST_CALLS or sum(seconds) < budget:
            start = time.perf_counter()
            call(net)
            seconds.append(time.perf_counter() - start)
        peak, remarks = _peak_bytes(), list(precision_report.lines(init)) if init else []
        used_16_bits = bool(precision_report.operators_in_16_bits())
        params = {name: param.data() for name, param in net.collect_params().items()}
        scores = [] if smooth is None else call(as_block(smooth, input_names, params, trained))
    remarks += [str(x.message) for x in caught if str(x.message).startswith("gluon_mp")]
    return _Measurement(outputs, scores, statistics.median(seconds), peak, used_16_bits, remarks)


def _before_ranking(model: StockModel) -> mx.sym.Symbol | None:
    """If the model ranks scores, a symbol of the last values that depend smoothly on its inputs."""
    layout = model.layout
    if not any(node["op"] in RANKING_OPS for node in layout.nodes):
        return None
    jumping = layout.downstream(lambda x: x["op"] in RANKING_OPS or bool(_JUMPS.search(x["op"])))
    computed = layout.downstream(lambda x: x["op"] in ("Convolution", "FullyConnected", "RNN"))
    edges = {edge for position in jumping for edge in layout.inputs_of(position)}
    last = sorted(edge for edge in edges if edge[0] in computed - jumping)
    uses_all = last and set(model.inputs) <= set(layout.select(last).list_inputs())
    return layout.select(last) if uses_all else None


def _in_new_process(args: argparse.Namespace, init: dict[str, Any] | None) -> _Measurement:
    """Gives each side a process of its own, so that its peak memory is its own."""
    side = init["target_dtype"] if init else "stock MXNet's float32"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_measure, args, init, _SECONDS).result()
        except mx.MXNetError as error:
            raise InputError(f"the model fails in {side} ({last_line(error)})") from error
        except BrokenProcessPool as error:
            raise InputError(f"the model crashes, or runs out of memory, in {side}") from error


def _serving_lines(found: saved.SavedModel, init: dict[str, Any]) -> Iterator[str]:
    """A program that serves the model from the user's own files."""
    inputs = list(found.model.inputs)
    graph, params = repr(str(found.symbol_file)), repr(str(found.params_file))
    settings = ", ".join(f"{key}={value!r}" for key, value in init.items())
    variables = [re.sub(r"\W|^(?=\d)", "_", name) for name in inputs]
    yield "from gluon_mp import amp"
    yield "import mxnet as mx"
    with saved.shape_semantics(found.symbol_file):
        numpy_mode = ["mx.npx.set_np(array=False)"] if mx.util.is_np_shape() else []
    yield from numpy_mode
    yield f"amp.init({settings})"
    if not found.is_cut:
        yield f"net = mx.gluon.SymbolBlock.imports({graph}, {inputs}, {params})"
        yield "net.hybridize(static_alloc=True)"
        yield f"outputs = net({', '.join(variables)})"
        return
    # A SymbolBlock would ask for the labels of a loss head. A Module infers their shapes.
    samples = found.model.inputs.items()
    shapes = ", ".join(f"mx.io.DataDesc({n!r}, {x.shape}, {x.dtype.name!r})" for n, x in samples)
    yield f"layers = mx.sym.load({graph}).get_internals()"
    yield f"symbol = mx.sym.Group([layers[name] for name in {found.output_names}])"
    yield f"net = mx.mod.Module(symbol, {inputs}, label_names=None)"
    yield f"net.bind([{shapes}], for_training=False)"
    yield f"params = {{k.split(':')[-1]: v for k, v in mx.nd.load({params}).items()}}"
    yield "net.set_params(params, params, allow_missing=True, allow_extra=True)"
    yield f"net.forward(mx.io.DataBatch([{', '.join(variables)}]))"
    yield "outputs = net.get_outputs()"


def _remedy(plain: _Measurement, mixed: _Measurement, dtype: str) -> str:
    if plain.scores:
        error = max(map(relative_error, mixed.scores, plain.scores))
        return (
            "The model ranks or thresholds its scores, so a small error can reorder its results. "
            f"Before that step the largest error is {error:.2g}. Judge it by your own metric."
        )
    other = "float16, which has 3 more bits" if dtype == BFLOAT16 else "bfloat16, for its range"
    return (
        f"Try real inputs, --fp32-ops with some of the operators above, or --target-dtype {other}."
    )


def _cautions(plain: _Measurement, mixed: _Measurement) -> Iterator[str]:
    """Why a model that is accurate enough may still not be worth serving in 16 bits."""
    if not mixed.used_16_bits:
        yield "But nothing ran in 16 bits on this input, so it gains nothing."
    elif mixed.seconds > plain.seconds:
        yield "But it was slower on this input. A larger batch may gain."


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    init = _init_arguments(args)
    dtype = init["target_dtype"]
    with reported(OSError), saved.shape_semantics(args.model):
        found = saved.load(args.model, args)
    shapes = ", ".join(f"{name} {x.shape}" for name, x in found.model.inputs.items())
    print(f"{found.symbol_file} with {found.params_file}, on {shapes}", *found.notes, sep="\n")
    plain = _in_new_process(args, None)
    if any(np.isnan(y).any() for y in plain.outputs):
        raise InputError("the outputs hold a NaN in float32 too; check --input and --params")
    mixed = _in_new_process(args, init)
    errors = list(map(relative_error, mixed.outputs, plain.outputs))
    print("\nRelative error against float32:")
    for name, error, values in zip(found.output_names, errors, plain.outputs, strict=True):
        is_flat = values.size > 1 and values.min() == values.max()
        caution = " (all its values are equal: try real inputs)" if is_flat else ""
        print(f"  {name}: {error:.2g}{caution}")
    print(f"\n{'precision':<10}{'ms a call':>10}{'speed':>8}{'peak MiB':>10}")
    for name, side in (("float32", plain), (dtype, mixed)):
        speed, mebibytes = plain.seconds / side.seconds, side.peak_bytes / 2**20
        print(f"{name:<10}{side.seconds * 1e3:10.2f}{speed:7.2f}x{mebibytes:10.0f}")
    print("", *mixed.remarks, sep="\n")
    print("\nTo serve it, with its inputs as NDArrays:", *_serving_lines(found, init), sep="\n    ")
    if not max(errors) <= args.tolerance:
        raise InputError(
            f"{dtype} misses the tolerance of {args.tolerance:g}. {_remedy(plain, mixed, dtype)}"
        )
    print(f"\nOK: {dtype} meets the tolerance of {args.tolerance:g}.", *_cautions(plain, mixed))
