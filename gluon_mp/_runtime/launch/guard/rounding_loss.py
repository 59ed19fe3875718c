"""The guard's exact test: estimates from samples how much information each layer loses to rounding.

Rounding changes a value by a fixed small share of its magnitude. That matters only if the magnitude
is mostly a constant offset, and the information is in small differences, as in prices near 1000.
Each estimate counts only the error that arises at one place, not the error inherited from earlier
layers, because a deep untrained model amplifies any rounding.

The native core's screen (src/core/screen.cc) must be suspicious of all that is found here, so a new
test needs a counterpart there or in `stock_screen.py`, or an exception in `sampling.stock_readers`.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from ...._compiler.sampling import Normalisation, Sample, SampledLayer, SamplePlan
from ...._dtypes import for_numpy

#: A layer stays float32 if its rounding error exceeds this share of its signal. In bfloat16,
#: ordinary layers have 0.002 to 0.01.
LIMIT = 0.04
#: With this many sampled rows, the channels' variances are used pooled. With twice as many, each
#: channel's own variance is used too.
_FEWEST_ROWS = 4
#: A sample with fewer values than this is too small to estimate a variance from.
_FEWEST_VALUES = 8
#: A value counts as overflowing if this multiple of it would: a sample misses the largest values.
_HEADROOM = 4
#: An RNN's sigmoid and tanh gates saturate beyond about this distance from zero.
_GATE_RANGE = 2
#: In inference, each input feature is assumed to have at least this standard deviation. Normalised
#: inputs then pass the test even if the rows of a batch are nearly identical.
_SERVED_DEVIATION = 0.25


class _Moments:
    """The mean square (`power`) and the variance of each column of a matrix, computed on demand."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix

    @cached_property
    def power(self) -> np.ndarray:
        return np.square(self.matrix, dtype=np.float64).sum(0) / len(self.matrix)

    @cached_property
    def variance(self) -> np.ndarray:
        return _Moments(self.matrix - self.matrix.mean(0, dtype=np.float64)).power


class _Values:
    """A sample as a matrix with a column for each channel, and the errors of rounding it."""

    def __init__(self, matrix: np.ndarray, dtype: str) -> None:
        is_finite = np.isfinite(matrix).all(1)  # drop rows with the infinities of padding or masks
        exact = (matrix if is_finite.all() else matrix[is_finite]).astype(np.float32, copy=False)
        self.rows, self.is_enough = len(exact), exact.size >= _FEWEST_VALUES
        exact = exact if self.rows else np.zeros((1, matrix.shape[1]), np.float32)
        self.exact, self._dtype = _Moments(exact), for_numpy(dtype)

    @cached_property
    def errors(self) -> _Moments:
        errors = self.exact.matrix.astype(self._dtype).astype(np.float32) - self.exact.matrix
        return _Moments(errors)

    def overflows(self) -> bool:
        largest = np.abs(self.exact.matrix).max(initial=0) * np.float32(_HEADROOM)
        return bool(np.isinf(largest.astype(self._dtype)))

    def lost_variation(self, least_deviation: float = 0) -> float:
        """Returns the standard deviation of the rounding errors, divided by that of the values.

        A channel whose own standard deviation is under `least_deviation` is given that instead.
        """
        if not self.is_enough:
            return 0
        whole = _share(*(each.matrix.var(dtype=np.float64) for each in (self.errors, self.exact)))
        if self.rows < _FEWEST_ROWS:
            return whole
        signal = np.maximum(self.exact.variance, least_deviation**2)
        return max(whole, self.share_of_channels(self.errors.variance, signal))

    def share_of_channels(self, noise: np.ndarray, signal: np.ndarray) -> float:
        """Returns the error's share for all channels pooled, or the channels' average if larger."""
        each = _share(noise, signal) if self.rows >= 2 * _FEWEST_ROWS else 0
        return max(_share(noise.sum(), signal.sum()), each)


_Samples = Mapping[Sample, _Values]
#: Layers, each with a share of its information that it would lose. A layer may come several times.
_Losses = Iterator[tuple[SampledLayer, float]]


def _share(noise: np.ndarray, signal: np.ndarray | float) -> float:
    """Averages sqrt(noise / signal) over channels. Each is capped at 1, and is 0 with no signal."""
    ratios = np.sqrt(noise / signal)
    return float(np.where(np.isfinite(ratios), np.minimum(ratios, 1), 0).mean())


def fragile_layers(
    sampling: SamplePlan, arrays: Mapping[Sample, np.ndarray], dtype: str, starts_model: bool
) -> dict[str, float]:
    """Maps the weight of each layer to keep in float32 to the share of information it would lose.

    `starts_model` is False for a graph whose inputs may be the results of earlier layers.
    """
    with np.errstate(all="ignore"):
        values = {s: _Values(s.as_matrix(array), dtype) for s, array in arrays.items()}
        found: dict[SampledLayer, float] = {}
        for layer, share in _losses(sampling, values, starts_model):
            if share > max(LIMIT, found.get(layer, 0)):
                found[layer] = share
        found = _with_neighbours(found, sampling.layers, values) if found else found
    return {layer.weight: found[layer] for layer in sampling.layers if layer in found}


def _losses(sampling: SamplePlan, values: _Samples, starts_model: bool) -> _Losses:
    for layer in sampling.layers:
        # Only the model's inputs are tested for varying too little. Hidden activations often do,
        # as after global pooling, which is harmless unless a later operator subtracts their offset.
        if starts_model and not layer.is_hidden:
            # Training learns from the differences between a batch's rows. In inference, nearly
            # identical rows are normal, as when a forecaster samples many paths from one history.
            least_deviation = 0 if sampling.training else _SERVED_DEVIATION
            yield layer, values[layer.data].lost_variation(least_deviation)
        yield layer, float(values[layer.data].overflows() or values[layer.result].overflows())
        yield layer, _lost_to_cancelling(layer, values)
    for norm in sampling.normalisations:
        yield from _lost_to_normalising(norm, values)
    for operand, sources, total in sampling.readers:
        noise = values[operand].errors.power.mean()
        for layer in sources:
            if total is None:
                yield layer, _share(noise, 1)
            elif values[total].is_enough:
                # After float32 sums, an offset that comes later is added without an error.
                most = np.inf if layer.rounds_result else values[layer.result].errors.power.mean()
                yield layer, _share(np.minimum(noise, most), values[total].exact.power.mean())


def _lost_to_cancelling(layer: SampledLayer, values: _Samples) -> float:
    """Returns the error from rounding a layer's input and weight, as a share of its result."""
    data, result = values[layer.data], values[layer.result]
    if not layer.weights:
        return 0
    weights = values[layer.weights]
    noise = weights.exact.power * data.errors.power + weights.errors.power * data.exact.power
    # A result with very few values may be near zero by chance, so assume a magnitude of 1 at least.
    least = _GATE_RANGE**2 if layer.is_gated else float(not result.is_enough)
    return _share(layer.kernel_size * noise.sum(), max(result.exact.power.mean(), least))


def _lost_to_normalising(norm: Normalisation, values: _Samples) -> _Losses:
    """Yields the layers before a normalisation, each with its error after being normalised."""
    data = values[norm.data]
    if norm.statistics:
        mean, variance = (values[sample].exact.matrix for sample in norm.statistics)
        if not all(values[sample].rows for sample in norm.statistics):
            return
        noise = data.errors.power
        signal = np.maximum(_Moments(data.exact.matrix - mean).power, variance[0]) + norm.eps
    elif data.rows >= _FEWEST_ROWS:
        noise, signal = data.errors.variance, data.exact.variance + norm.eps
    else:
        return
    if (share := data.share_of_channels(noise, signal)) > LIMIT:
        # Blame the layers whose own results have the large offset, or else the last layer.
        holders = [layer for layer in norm.sources if values[layer.result].lost_variation() > LIMIT]
        yield from ((layer, share) for layer in holders or norm.sources[-1:])
    # Rounding a layer's input can make its result constant, and the test above then sees no error.
    # So also estimate the error that the input's rounding carries through the weight.
    layer = norm.sources[-1]
    if layer.weights and not layer.is_gated:
        noise = values[layer.weights].exact.power * values[layer.data].errors.variance
        own = values[layer.result].exact.variance.mean()
        yield layer, _share(layer.kernel_size * noise.sum(), max(own, signal.mean()))


def _with_neighbours(
    found: dict[SampledLayer, float], layers: list[SampledLayer], values: _Samples
) -> dict[SampledLayer, float]:
    """Extends `found` by the adjacent layers whose inputs also have a large offset."""
    shares = {layer: values[layer.data].lost_variation() for layer in layers}
    for layer in reversed(layers):
        if layer in found and shares[layer] > LIMIT:
            found |= {x: shares[x] for x in layer.sources if x not in found and shares[x] > LIMIT}
    for layer in layers:
        if shares[layer] > LIMIT and not found.keys().isdisjoint(layer.sources):
            found.setdefault(layer, shares[layer])
    return found
