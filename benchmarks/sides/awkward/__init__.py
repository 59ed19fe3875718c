"""Programs that are hard to speed up: tiny operators, narrow layers, changing values or shapes.

Each function builds a program, and returns its step.
"""

from collections.abc import Callable
from functools import partial

import gluon_mp  # noqa: F401  (its shim must be installed before MXNet is imported)
from sides.awkward import eager, images, modules, textbook
from sides.awkward.training import Step
from sides.mxnet_programs import buckets_step

STEPS: dict[str, Callable[[], Step]] = {
    "actor-critic": eager.actor_critic,
    "constant scalar": partial(eager.fade_in, changes=False),
    "changing scalar": partial(eager.fade_in, changes=True),
    "changing reshapes": eager.explicit_reshapes,
    "bidirectional GRU": eager.bidirectional_gru,
    "GPVAR prediction": eager.gpvar_prediction,
    "LeNet, np": partial(textbook.lenet, normalises=False),
    "BatchNorm from scratch, np": partial(textbook.lenet, normalises=True),
    "MLP, np": textbook.mlp,
    "DeepFM, np": textbook.deep_fm,
    "MLP from scratch, nd": partial(textbook.mlp_from_scratch, is_numpy=False),
    "MLP from scratch, np": partial(textbook.mlp_from_scratch, is_numpy=True),
    "Transformer, nd": partial(textbook.transformer, is_numpy=False),
    "Transformer, np": partial(textbook.transformer, is_numpy=True),
    "narrow Transformer, np": partial(textbook.transformer, is_numpy=True, width=32, length=10),
    "Transformer decoding, np": textbook.decoding,
    "DCGAN": partial(images.gan, is_spectral=False),
    "SN-GAN": partial(images.gan, is_spectral=True),
    "style network": images.style_network,
    "CapsNet": modules.capsules,
    "wide and deep": modules.wide_and_deep,
    "int8 Module": modules.quantized,
    "photos, hybridized": partial(modules.serving, modules.PHOTOS, as_module=False),
    "photos, Module": partial(modules.serving, modules.PHOTOS, as_module=True),
    "two batch sizes, hybridized": partial(modules.serving, modules.BATCHES, as_module=False),
    "two batch sizes, Module": partial(modules.serving, modules.BATCHES, as_module=True),
    "40 buckets": partial(buckets_step, range(1, 41), 32, 200, 2000),
    "dropped Modules": modules.dropped_modules,
    "small requests after a large one": images.after_a_large_request,
}
