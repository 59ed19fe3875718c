"""The three ways to apply checked gradients: directly, on a kvstore, or through a subclass.

Each takes the gradients of every device, and for every device the factor that unscales and clips.
"""

from contextlib import nullcontext

from ..._mxnet.gluon.buffers import mark_fresh, weights_on
from ..._mxnet.optimizers import numbers_of
from ...optimizer._mixin import scaling_gradients
from .gradients import DeviceGrads, Gradients

_UNSCALED = nullcontext()


def directly(gradients: Gradients, work: list[DeviceGrads], factors: list[float]) -> None:
    """Calls the optimizer once for each device."""
    internals = gradients.internals
    optimizer = internals.optimizer
    # All devices share one optimizer and scheduler. Reset their counters before each device, so
    # that every replica of a weight gets the same update.
    shared = (optimizer, optimizer.lr_scheduler) if len(work) > 1 else ()
    before = [(owner, numbers_of(owner)) for owner in shared if numbers_of(owner)]
    for (device, indices, grads), factor in zip(work, factors, strict=True):
        if indices:
            for owner, numbers in before:
                vars(owner).update(numbers)
            weights = weights_on(device, internals.params, indices)
            with scaling_gradients(optimizer, factor) if factor != 1 else _UNSCALED:
                internals.update(device, indices, weights, grads)


def on_store(gradients: Gradients, work: list[DeviceGrads], factors: list[float]) -> None:
    """Has the kvstore sum the gradients and update. A stale gradient counts as zero."""
    indices = sorted({index for _, indices, _ in work for index in indices})
    gradients.zero_stale(indices)
    with scaling_gradients(gradients.internals.optimizer, min(factors, default=1.0)):
        gradients.internals.update_on_store(indices)


def through_subclass(gradients: Gradients, work: list[DeviceGrads], factors: list[float]) -> None:
    """Unscales and clips the gradients in place, and calls the subclass's own `_update`."""
    gradients.float32.multiply(min(factors, default=1.0))
    mark_fresh(gradients.params, [(i, device) for device, indices, _ in work for i in indices])
    gradients.are_checked = True
    try:
        gradients.internals.run_update()
    finally:
        gradients.are_checked = False
