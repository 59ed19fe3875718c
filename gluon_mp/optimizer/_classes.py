"""The stock optimizers with masters, AdamW, and `create`."""

import math
from typing import Any

from mxnet import nd
from mxnet import optimizer as stock

from .._mxnet.optimizers import advance
from ._mixin import BUILT_IN, SUBCLASSES, MultiPrecisionMixin, ask_for_lists, with_masters


class _BuiltIn(MultiPrecisionMixin):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if _BuiltIn in cls.__bases__:
            # Pickles of saved states then hold the public name.
            cls.__module__ = "gluon_mp.optimizer"
            BUILT_IN.add(cls)
            if cls.__bases__[-1] is not stock.Optimizer:
                SUBCLASSES[cls.__bases__[-1]] = cls

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        ask_for_lists(self)


class SGD(_BuiltIn, stock.SGD):
    """Stock SGD with float32 masters and a fused step."""


class ccSGD(_BuiltIn, stock.ccSGD):
    """Stock ccSGD with float32 masters and a fused step."""


class NAG(_BuiltIn, stock.NAG):
    """Stock NAG with float32 masters and a fused step."""


class Signum(_BuiltIn, stock.Signum):
    """Stock Signum with float32 masters."""


class FTML(_BuiltIn, stock.FTML):
    """Stock FTML with float32 masters."""


class LARS(_BuiltIn, stock.LARS):
    """Stock LARS with float32 masters and a fused step."""


class LBSGD(_BuiltIn, stock.LBSGD):
    """Stock LBSGD with float32 masters."""


class LAMB(_BuiltIn, stock.LAMB):
    """Stock LAMB with float32 masters and a fused step."""


class DCASGD(_BuiltIn, stock.DCASGD):
    """Stock DCASGD with float32 masters."""

    def update(self, index: Any, weight: nd.NDArray, grad: nd.NDArray, state: Any) -> None:
        velocity, previous = state
        if velocity is None:
            super().update(index, weight, grad, state)
            return
        # The stock method asks for the truth value of this array, which raises.
        (lr,), (wd,), _ = advance(self, [index])
        grad = grad * self.rescale_grad
        if self.clip_gradient is not None:
            grad = grad.clip(-self.clip_gradient, self.clip_gradient)
        delay = self.lamda * grad * grad * (weight - previous)
        velocity[:] = self.momentum * velocity - lr * (grad + wd * weight + delay)
        previous[:] = weight
        weight += velocity


class SGLD(_BuiltIn, stock.SGLD):
    """Stock SGLD with float32 masters."""


class Adam(_BuiltIn, stock.Adam):
    """Stock Adam with float32 masters and a fused step."""


class AdaGrad(_BuiltIn, stock.AdaGrad):
    """Stock AdaGrad with float32 masters."""


class RMSProp(_BuiltIn, stock.RMSProp):
    """Stock RMSProp with float32 masters and a fused step."""


class AdaDelta(_BuiltIn, stock.AdaDelta):
    """Stock AdaDelta with float32 masters."""


class Ftrl(_BuiltIn, stock.Ftrl):
    """Stock Ftrl with float32 masters."""


class Adamax(_BuiltIn, stock.Adamax):
    """Stock Adamax with float32 masters."""

    def update(self, index: Any, weight: nd.NDArray, grad: nd.NDArray, state: Any) -> None:
        (lr,), (wd,), (count,) = advance(self, [index])
        grad = grad * self.rescale_grad + wd * weight
        if self.clip_gradient is not None:
            grad = grad.clip(-self.clip_gradient, self.clip_gradient)
        mean, peak = state
        mean[:] = self.beta1 * mean + (1 - self.beta1) * grad
        peak[:] = nd.maximum(self.beta2 * peak, grad.abs())
        # Stock divides 0 by 0 where no gradient has arrived yet.
        weight -= lr / (1 - self.beta1**count) * mean / (peak + (peak == 0))


class Nadam(_BuiltIn, stock.Nadam):
    """Stock Nadam with float32 masters."""


class GroupAdaGrad(_BuiltIn, stock.contrib.GroupAdaGrad):
    """Stock GroupAdaGrad with float32 masters."""


class AdamW(_BuiltIn, stock.Optimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter), float32 masters and a fused step.

    With bias-corrected moments m and v, a step is `w -= lr * (m / (sqrt(v) + epsilon) + wd * w)`.

    Args:
        learning_rate: `lr` above.
        beta1: The share of m that a step keeps.
        beta2: The share of v that a step keeps.
        epsilon: Keeps the quotient finite.
        **kwargs: The arguments of every optimizer, such as `wd`, which is 0 by default.

    Example:
        trainer = gluon_mp.Trainer(net.collect_params(), AdamW(3e-4, wd=0.01))
    """

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        for name, beta in (("beta1", beta1), ("beta2", beta2)):
            if not 0 <= beta < 1:
                raise ValueError(f"{name} must be at least 0 and less than 1, not {beta!r}")
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon

    def create_state(self, index: Any, weight: nd.NDArray) -> tuple[nd.NDArray, ...]:
        return tuple(nd.zeros(weight.shape, weight.context, weight.dtype) for _ in range(2))

    def update(self, index: Any, weight: nd.NDArray, grad: nd.NDArray, state: Any) -> None:
        (lr,), (wd,), (count,) = advance(self, [index])
        dense = weight if weight.stype == "default" else weight.tostype("default")
        if wd:
            dense *= 1 - lr * wd
        # The operator leaves out the bias correction, which folds into its rate and its epsilon.
        root = math.sqrt(1 - self.beta2**count)
        nd.adam_update(
            dense,
            grad if grad.stype == "default" else grad.tostype("default"),
            *state,
            out=dense,
            lr=lr * root / (1 - self.beta1**count),
            beta1=self.beta1,
            beta2=self.beta2,
            epsilon=self.epsilon * root,
            rescale_grad=self.rescale_grad,
            clip_gradient=self.clip_gradient or -1,
        )
        if dense is not weight:
            dense.tostype(weight.stype).copyto(weight)


def create(name: str, **kwargs: Any) -> Any:
    """Makes an optimizer that keeps masters, by its name.

    Args:
        name: "adamw", or any name that is registered with MXNet, in any letter case.
        **kwargs: The optimizer's arguments.

    Example:
        optimizer = gluon_mp.optimizer.create("nag", momentum=0.9, multi_precision=True)
    """
    known = {"adamw": AdamW, **stock.Optimizer.opt_registry}
    kind = known.get(name.strip().lower()) if isinstance(name, str) else None
    if kind is None:
        raise ValueError(f"{name!r} names no optimizer; use one of {', '.join(sorted(known))}")
    return with_masters(kind(**kwargs))
