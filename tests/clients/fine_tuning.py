"""Fine-tunes a small GluonNLP BERT as its scripts do, without gluon_mp, and prints the losses."""

import json

import gluonnlp as nlp
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

WORDS, WIDTH, TOKENS, BATCH = 200, 128, 32, 16
mx.random.seed(0)
generator = np.random.default_rng(0)
encoder = nlp.model.BERTEncoder(
    num_layers=2, units=WIDTH, hidden_size=4 * WIDTH, max_length=TOKENS, num_heads=4
)
bert = nlp.model.BERTModel(encoder, WORDS, 2, WIDTH, WIDTH, use_decoder=False, use_classifier=False)
net = nlp.model.BERTClassifier(bert, dropout=0)
net.initialize(mx.init.Normal(0.02))
net.hybridize(static_alloc=True)
params = net.collect_params()
trainer = gluon.Trainer(
    params, "bertadam", {"learning_rate": 5e-4, "wd": 0.01}, update_on_kvstore=False
)
cross_entropy, losses = gluon.loss.SoftmaxCELoss(), []
for _ in range(30):
    # A sentence's label says which half of the vocabulary it is from.
    labels = generator.integers(2, size=BATCH)
    words = generator.integers(WORDS // 2, size=(BATCH, TOKENS)) + labels[:, None] * (WORDS // 2)
    lengths = nd.array(generator.integers(8, TOKENS, BATCH))
    with autograd.record():
        loss = cross_entropy(
            net(nd.array(words), nd.zeros(words.shape), lengths), nd.array(labels)
        ).mean()
    loss.backward()
    trainer.allreduce_grads()
    nlp.utils.clip_grad_global_norm([p for p in params.values() if p.grad_req != "null"], 1)
    trainer.update(1)
    losses.append(loss.asscalar().item())
print(json.dumps(losses))
