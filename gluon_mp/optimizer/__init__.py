"""Optimizers that keep float32 masters for float16 and bfloat16 weights."""

from typing import Any

import mxnet as mx

from ._mixin import MultiPrecisionMixin, with_masters


def create(name: str, **kwargs: Any) -> Any:
    return with_masters(mx.optimizer.create(name, **kwargs))


__all__ = ["MultiPrecisionMixin", "create"]
