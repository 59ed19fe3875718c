"""Trains and queries every GluonTS estimator, and writes what came out. It knows nothing of us."""

import json
import logging
import sys
import time
import warnings

import mxnet as mx
import numpy as np
from gluonts import mx as models
from gluonts.dataset.common import ListDataset
from gluonts.mx.block.encoder import MLPEncoder
from gluonts.mx.block.scaler import MeanScaler
from gluonts.mx.trainer.callback import TrainingHistory

LENGTH, SUMMING = 24, np.vstack([np.ones(4), np.eye(4)])
HOURS = np.arange(40 * LENGTH)
BOTTOM = 5 + np.sin(HOURS / 4) + np.random.default_rng(0).standard_normal((32, len(HOURS))) / 9


def dataset(targets):
    entries = [{"start": "2020-01-01", "target": x, "feat_static_cat": [0]} for x in targets]
    return ListDataset(entries, "H", one_dim_target=targets[0].ndim == 1)


SINGLE, JOINT = dataset(BOTTOM), dataset([SUMMING @ BOTTOM[:4]])
HOURLY = {"freq": "H", "prediction_length": LENGTH}
SEQ2SEQ = {"cardinality": [1], "embedding_dimension": 4, "scaler": MeanScaler()}
#: Estimator: its data, and the arguments that have no default.
ESTIMATORS = {
    "CanonicalRNN": (SINGLE, {**HOURLY, "context_length": LENGTH}),
    "DeepAR": (SINGLE, HOURLY),
    "DeepFactor": (SINGLE, HOURLY),
    "DeepRenewalProcess": (
        dataset(np.round(BOTTOM - 4).clip(0)),
        {"prediction_length": LENGTH, "context_length": LENGTH, "num_cells": 40, "num_layers": 1},
    ),
    "DeepState": (
        SINGLE,
        {**HOURLY, "cardinality": [1], "use_feat_static_cat": False, "past_length": LENGTH},
    ),
    "DeepVAR": (JOINT, {**HOURLY, "target_dim": 5}),
    "DeepVARHierarchical": (JOINT, {**HOURLY, "S": SUMMING, "num_samples_for_loss": 10}),
    "GaussianProcess": (SINGLE, {**HOURLY, "cardinality": 1}),
    "GPVAR": (JOINT, {**HOURLY, "target_dim": 5}),
    "LSTNet": (
        JOINT,
        {
            "prediction_length": LENGTH,
            "context_length": 4 * LENGTH,
            "num_series": 5,
            "skip_size": 4,
            "ar_window": 4,
            "channels": 32,
        },
    ),
    "MQCNN": (SINGLE, HOURLY),
    "MQRNN": (SINGLE, HOURLY),
    "NBEATS": (dataset(1e6 + 1e4 * BOTTOM), HOURLY),
    "NBEATSEnsemble": (
        SINGLE,
        {
            **HOURLY,
            "meta_bagging_size": 1,
            "meta_context_length": [48],
            "meta_loss_function": ["MASE"],
            "num_stacks": 3,
        },
    ),
    "Seq2Seq": (
        SINGLE,
        {**HOURLY, **SEQ2SEQ, "decoder_mlp_layer": [32], "decoder_mlp_static_dim": 32},
    ),
    "SimpleFeedForward": (SINGLE, {"prediction_length": LENGTH}),
    "TemporalFusionTransformer": (SINGLE, HOURLY),
    "Transformer": (SINGLE, HOURLY),
    "WaveNet": (SINGLE, {**HOURLY, "num_parallel_samples": 10}),
}


def run(name):
    data, arguments = ESTIMATORS[name]
    mx.random.seed(0)
    np.random.seed(0)
    history = TrainingHistory()
    # Some networks cannot be traced, and their estimators say so only by failing.
    hybridize = name not in ("DeepState", "GaussianProcess", "DeepVARHierarchical", "Seq2Seq")
    trainer = models.Trainer(
        epochs=1, num_batches_per_epoch=4, callbacks=[history], hybridize=hybridize
    )
    extra = {"encoder": MLPEncoder([32])} if name == "Seq2Seq" else {}
    predictor = getattr(models, f"{name}Estimator")(**arguments, **extra, trainer=trainer).train(
        data
    )
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        forecasts = list(predictor.predict(data))
        seconds.append(time.perf_counter() - start)
    values = np.array([f.samples if hasattr(f, "samples") else f.forecast_array for f in forecasts])
    found = {"loss": history.loss_history[:1], "seconds": min(seconds)}
    found |= {
        "median": float(np.median(values)),
        "spread": float(np.subtract(*np.percentile(values, [75, 25]))),
    }
    found["distinct"] = len(np.unique(values[:8]))
    if name == "DeepVARHierarchical":
        found["incoherence"] = float(
            np.abs(values[..., 0] - values[..., 1:].sum(-1)).max() / np.abs(values).mean()
        )
    return found


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "(?!gluon_mp)")
    logging.disable(logging.WARNING)
    results = {}
    for name in sys.argv[2:] or ESTIMATORS:
        try:
            results[name] = run(name)
        except Exception as error:
            logging.exception(name)
            results[name] = {"error": repr(error)[-300:]}
    with open(sys.argv[1], "w") as file:
        json.dump(results, file)
