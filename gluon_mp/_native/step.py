"""The fused optimizer step and the sums of squares of the native core."""

from collections.abc import Sequence

from mxnet import nd


def sum_of_squares(arrays: Sequence[nd.NDArray]) -> nd.NDArray | None:
    return None
