"""A moving average of a model's weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from mxnet import autograd, nd
from mxnet.gluon import Parameter

from .._arrays.casts import astype, convert
from .._checkpoint.checkpoints import parameters_of
from .._dtypes import FLOAT32, FLOATS, HALVES
from .._mxnet.arrays import dtype_of, invoke
from .._mxnet.gluon.buffers import is_constant, parameter_dtype, storage, weights_of
from .._mxnet.gluon.structure import storage_type
from .._mxnet.trainers import state_of
from .._native.fused_step import FusedStep, connected
from .._native.packing import Form, Packed
from ..optimizer._state import State
from ..optimizer._storage import float32_weight
from .scalers import number


class EMA:
    """A float32 moving average of a model's weights and running statistics.

    It averages a 16-bit weight's float32 master, if the Trainer keeps one. Do not keep an average
    by hand in a 16-bit copy of the model: each small change would be rounded away.

    Args:
        net: A Block, or a list or dict of Blocks. The average starts from the current weights.
            A parameter with deferred initialization joins at the first `update` after that.
        decay: The share of the old average that an update keeps, from 0 to 1. You may change the
            attribute of this name later, as in a warm-up.

    Example:
        ema = gluon_mp.EMA(net, 0.999)
        for x, y in batches:
            ...
            if trainer.step(len(x)):
                ema.update()
        with ema.applied():
            evaluate(net)
    """

    def __init__(self, net: Any, decay: float) -> None:
        self.decay = number("decay", decay, 0, 1)
        self._params = [param for param in parameters_of(net) if not is_constant(param)]
        for param in self._params:
            if storage_type(param) != "default":
                raise ValueError(
                    f"EMA takes dense parameters, and {param.name} is {storage_type(param)}; "
                    "use Embedding(sparse_grad=True), whose weight is dense"
                )
        self._averages: dict[Parameter, nd.NDArray] = {}
        self._is_applied = False
        self._start()

    def _start(self) -> None:
        """Starts an average, at the current values, for each initialized parameter without one."""
        new = [
            param
            for param in self._params
            if param not in self._averages
            and storage(param) is not None
            and parameter_dtype(param) in FLOATS
        ]
        for param in new:
            weight = weights_of(param)[0]
            self._averages[param] = nd.zeros(weight.shape, weight.context)
        self._move(new, 1.0)

    def update(self) -> None:
        """Moves the average towards the weights, in one pass. Call it after each step.

        Example:
            if trainer.step(len(x)):
                ema.update()
        """
        self._refuse_if_applied("update")
        share = 1 - number("decay", self.decay, 0, 1)
        self._move(list(self._averages), share)
        if len(self._averages) < len(self._params):
            self._start()

    def _move(self, params: list[Parameter], share: float) -> None:
        weights = [weights_of(param)[0] for param in params]
        masters = [_master_of(param) for param in params]
        averages = [self._averages[param] for param in params]
        unfit: Any = range(len(params))
        if params and (library := connected()) is not None:
            rows = [_row(*arrays) for arrays in zip(weights, masters, averages, strict=True)]
            settings = SimpleNamespace(share=share)
            step = FusedStep(library, "moving_average", rows)
            unfit = step.drop_unfit(settings, needs_master=False)
            step.push(settings, {})
        for at in unfit:
            with autograd.pause():
                wide = _wide(weights[at], masters[at])
                average = self._averages[params[at]] = averages[at].as_in_context(wide.context)
                average[:] = _blended(average, wide, share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A scope in which the model has the average as its weights, to evaluate or to save.

        Afterwards its weights are what they were, bit for bit. Do not train in it.

        Example:
            with ema.applied():
                net.save_parameters("averaged.params")
        """
        self._refuse_if_applied("applied")
        with autograd.pause():
            kept = {param: [x.copy() for x in weights_of(param)] for param in self._averages}
        self._is_applied = True
        try:
            _write({param: [self._averages[param]] * len(kept[param]) for param in kept})
            yield
        finally:
            _write(kept)
            self._is_applied = False

    def _refuse_if_applied(self, action: str) -> None:
        if self._is_applied:
            raise RuntimeError(
                f"{action} was called inside `with ema.applied()`, where the model's own weights "
                "are put aside. Call it outside that scope."
            )

    def _resume(self, averages: dict[Parameter, nd.NDArray]) -> None:
        """Loads a checkpoint's averages. Those that it lacks start from the current weights."""
        self._averages = {
            param: averages[param].as_in_context(weights_of(param)[0].context)
            for param in self._params
            if param in averages
        }
        self._start()


def _master_of(param: Parameter) -> nd.NDArray | Packed | None:
    state = state_of(param) if parameter_dtype(param) in HALVES else None
    return state.master if isinstance(state, State) else None


def _row(weight: nd.NDArray, master: Any, average: nd.NDArray) -> tuple[int, ...]:
    address = 0 if master is None else master.handle.value
    form = getattr(master, "form", Form.FLOAT32)
    return weight.handle.value, 0, address, average.handle.value, 0, 0, form, 0


def _wide(weight: nd.NDArray, master: Any) -> nd.NDArray:
    # Ignore a packed master here. The fused kernel rejects one only if its weight has been cast.
    if isinstance(master, nd.NDArray) and master.context == weight.context:
        return float32_weight(weight, master)
    return astype(weight, FLOAT32)


def _blended(average: nd.NDArray, weight: nd.NDArray, share: float) -> nd.NDArray:
    if share in (0, 1):
        return weight if share else average
    # The form `average + share * change` keeps a constant weight's average exact. An infinite
    # weight needs the other form, because inf - inf is NaN.
    weight, average = weight.as_nd_ndarray(), average.as_nd_ndarray()
    change = weight - average
    mixed = (1 - share) * average + share * weight
    return nd.where(change.abs() < math.inf, average + share * change, mixed)


def _write(values: dict[Parameter, list[nd.NDArray]]) -> None:
    with autograd.pause():
        for param, sources in values.items():
            for weight, source in zip(weights_of(param), sources, strict=True):
                invoke("_copyto", [convert(source, dtype_of(weight))], weight)
