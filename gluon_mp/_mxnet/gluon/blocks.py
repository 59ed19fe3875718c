"""Reads and changes the private attributes of Gluon's Blocks: children, parameters, graphs."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import mxnet as mx
from mxnet import gluon, nd
from mxnet.gluon import Block, Parameter, nn, rnn

from ..._dtypes import name_of
from ..registry import symbol_json

AnySymbolBlock = TypeVar("AnySymbolBlock", bound=gluon.SymbolBlock)
_LAYERS = (nn.Dense, nn.conv_layers._Conv, rnn.RecurrentCell, rnn.rnn_layer._RNNLayer)


def descendants(block: Block) -> Iterator[Block]:
    yield block
    for child in block._children.values():
        yield from descendants(child)


def paths(block: Block, path: str) -> dict[Block, str]:
    """Maps each descendant to an expression for it, such as `net.features[0]` if `path` is net."""
    found = {block: path}
    for position, (key, child) in enumerate(block._children.items()):
        if getattr(block, key, None) is child:
            step = f".{key}"
        else:
            step = f"[{position}]" if hasattr(block, "__getitem__") else f"._children[{key!r}]"
        for inner, inner_path in paths(child, path + step).items():
            found.setdefault(inner, inner_path)
    return found


def is_initialized(param: Parameter) -> bool:
    """Whether the parameter has values, or will get them by deferred initialisation."""
    return param._data is not None or bool(param._deferred_init)


def has_convolution(block: Block) -> bool:
    return any(isinstance(child, nn.conv_layers._Conv) for child in descendants(block))


def is_hybridized(block: Block) -> bool:
    return isinstance(block, gluon.SymbolBlock) or getattr(block, "_active", False)


def own_parameters(block: Block) -> dict[str, Parameter]:
    """A Block's parameters, without its children's, by the names of their attributes."""
    return block._reg_params


def is_stock_layer(block: Block) -> bool:
    """Whether it is one of Gluon's dense, convolutional or recurrent layers."""
    return isinstance(block, _LAYERS)


def has_own_weights(block: Block) -> bool:
    return any(not isinstance(param, gluon.Constant) for param in block._reg_params.values())


def main_weight(block: Block) -> Parameter | None:
    """For a layer that computes its weight, as spectral norm does: the parameter behind it."""
    own = [param for param in block._reg_params.values() if len(param.shape or ()) > 1]
    trained = [param for param in own if param.grad_req != "null"]
    if isinstance(block, rnn.rnn_layer._RNNLayer):
        return own[0]
    return trained[0] if len(trained) == 1 else None


def is_fixed_loss(block: Block) -> bool:
    """True for a Loss whose own parameters are all frozen, such as the window of SSIM."""
    is_loss, own = isinstance(block, gluon.loss.Loss), block._reg_params.values()
    return is_loss and bool(own) and all(param.grad_req == "null" for param in own)


def attach(owner: Block | Parameter, name: str, value: Any) -> None:
    """Stores a private attribute on a Block or a Parameter. Deep copies of it get the value too."""
    vars(owner)[f"_gluon_mp_{name}"] = value


def set_kept(owner: Block | Parameter, is_kept: bool) -> None:
    attach(owner, "kept", is_kept)


def is_kept(owner: Block | Parameter) -> bool:
    return vars(owner).get("_gluon_mp_kept", False)


def hybridize_flags(block: gluon.HybridBlock) -> dict[str, Any]:
    return dict(block._flags)


def forget_graph(block: gluon.HybridBlock) -> None:
    block._clear_cached_op()


@contextmanager
def on_own_graphs(hybrid: list[gluon.HybridBlock]) -> Iterator[None]:
    """A scope in which these Blocks may be traced again. It restores their old graphs on exit."""
    fields = ("_cached_graph", "_cached_op", "_cached_op_args")
    saved = [{field: getattr(block, field) for field in fields} for block in hybrid]
    try:
        yield
    finally:
        for block, values in zip(hybrid, saved, strict=True):
            vars(block).update(values)


def op_hook(block: gluon.HybridBlock) -> tuple[Any, bool] | None:
    """The callback and the `monitor_all` flag of `register_op_hook`; None if there is no hook."""
    return (block._callback, block._monitor_all) if block._callback else None


def parameter_dtypes(block: Block) -> set[str]:
    return {name_of(p.dtype) for p in block.collect_params().values() if p.dtype is not None}


def traced_symbol(block: gluon.HybridBlock) -> tuple[mx.sym.Symbol, list[str]]:
    """A Block's graph, and the names of its data inputs."""
    if not block._cached_graph:
        raise RuntimeError("this Block has no graph yet; call hybridize(), then run it once")
    data, symbol = block._cached_graph
    return symbol, [variable.name for variable in data]


def symbol_copy(block: gluon.HybridBlock, kind: type[AnySymbolBlock]) -> AnySymbolBlock:
    """A SymbolBlock with `block`'s graph and signature, and parameters that have no values."""
    data, symbol = block._cached_graph
    # Drop the declared dtypes: SymbolBlock's dtype inference fails on 16-bit parameters.
    untyped = json.loads(symbol.tojson(remove_amp_cast=False))
    for node in untyped["nodes"]:
        node.get("attrs", {}).pop("__dtype__", None)
    loaded = mx.sym.load_json(symbol_json(untyped))
    copy = kind(loaded if type(symbol) is mx.sym.Symbol else loaded.as_np_ndarray(), list(data))
    copy._in_format, copy._out_format = block._in_format, block._out_format
    return copy


def reduced(param: Parameter) -> nd.NDArray:
    """A copy of a parameter's value, on the CPU."""
    return param._reduce()


def give_value(param: Parameter, value: nd.NDArray, ctx: Any) -> None:
    param._load_init(value, ctx, cast_dtype=True, dtype_source="saved")


def graph_values(block: gluon.HybridBlock) -> dict[str, nd.NDArray]:
    """Copies of the parameters of a Block's graph, including any that `optimize_for` added."""
    symbol, data = traced_symbol(block)
    added = {param.name: param for is_data, param in block._cached_op_args if not is_data}
    params = {**block.collect_params(), **added}
    return {name: reduced(params[name]) for name in symbol.list_inputs() if name not in data}


def save_arrays(path: str, arrays: dict[str, nd.NDArray]) -> None:
    """Saves arrays and reads the file back, since MXNet ignores a failure to write its end."""
    save, load = (mx.npx.save, mx.npx.load) if mx.util.is_np_array() else (nd.save, nd.load)
    try:
        save(path, arrays)
        load(path)
    except mx.MXNetError as error:
        raise OSError(
            f"the parameters could not be written whole; is the disk full? {error}"
        ) from error


def rebuilt_buckets(module: Any, convert: Callable[[mx.sym.Symbol], tuple[Any, Any, Any]]) -> Any:
    """A BucketingModule like `module`, whose symbols and parameters `convert` gives."""

    def generate(key: Any) -> tuple[Any, Any, Any]:
        symbol, data_names, label_names = module._call_sym_gen(key)
        return convert(symbol)[0], data_names, label_names

    converted = {key: convert(bucket.symbol) for key, bucket in module._buckets.items()}
    _, arg_params, aux_params = converted[module._default_bucket_key]
    settings = ("context", "work_load_list", "fixed_param_names", "state_names", "group2ctxs")
    return mx.mod.BucketingModule.load_dict(
        {key: symbol for key, (symbol, _, _) in converted.items()},
        generate,
        module._default_bucket_key,
        {name: value.copy() for name, value in arg_params.items()},
        {name: value.copy() for name, value in aux_params.items()},
        logger=module.logger,
        **{name: getattr(module, f"_{name}") for name in (*settings, "compression_params")},
    )


@contextmanager
def on_copies(block: Block) -> Iterator[None]:
    """A scope in which a Block has copies of its parameters and gradients, not the originals."""
    fields = ("_data", "_grad", "_dtype", "_var")
    params = list(block.collect_params().values())
    saved = [[getattr(param, field) for field in fields] for param in params]
    try:
        for param in params:
            if param._data is not None:
                with mx.autograd.pause():
                    param._data = [x.copy() for x in param._data]
                param._init_grad()
        yield
    finally:
        for param, values in zip(params, saved, strict=True):
            vars(param).update(zip(fields, values, strict=True))
