"""Patches come and go with their owners."""

import copy
import gc

from mxnet import gluon, nd

import gluon_mp
from gluon_mp import amp
from gluon_mp._runtime import install
from tests.runtime.helpers import ones
from tests.support import sequence


def patched():
    table = *install.MIXED, *install.MODULES, *install.TRAINERS
    return {(id(owner), name): getattr(owner, name, None) for owner, name, _ in table}


def test_each_patch_goes_with_its_last_owner():
    gc.collect()
    originals = patched()
    assert not any(
        hasattr(value, "__wrapped__") and "gluon_mp" in value.__code__.co_filename
        for value in originals.values()
    )
    amp.init("bfloat16", adopt_trainers=True)
    assert all(value is not originals[key] for key, value in patched().items())
    layer = copy.deepcopy(gluon_mp.cast(sequence(ones()), "bfloat16"))[0]
    trainer = gluon_mp.Trainer(ones().collect_params(), "sgd", max_grad_norm=1)
    amp.reset()
    assert layer(nd.ones((1, 1))).asscalar() == 1
    del layer
    gc.collect()
    assert {key[1] for key, value in patched().items() if value is not originals[key]} == {
        "data",
        "set_data",
        "_call_cached_op",
    }
    del trainer
    gc.collect()
    assert all(value is originals[key] for key, value in patched().items())


def test_a_patch_that_another_library_has_wrapped_is_not_torn_off(monkeypatch):
    amp.init("bfloat16")
    ours = gluon.Block.__call__

    def theirs(block, *args):
        return ours(block, *args) + 1

    with monkeypatch.context() as patch:
        patch.setattr(gluon.Block, "__call__", theirs)
        amp.reset()
        assert ones()(nd.ones((1, 1))).asscalar() == 2
    amp.init("bfloat16")
    amp.reset()
    assert gluon.Block.__call__ is ours.__wrapped__
