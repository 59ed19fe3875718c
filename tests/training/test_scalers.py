import pytest

import gluon_mp
from gluon_mp import amp
from tests.training.helpers import INF, NAN, Weight, sgd, step


def scales(net, trainer, gradients):
    seen = []
    for gradient in gradients:
        seen.append(trainer.loss_scale)
        step(net, trainer, gradient)
    return seen


def test_back_off_applies_at_the_very_next_step():
    amp.init("float16")
    net = Weight()
    trainer = sgd(net)
    assert scales(net, trainer, [INF] * 3) == [65536, 32768, 16384]
    assert (trainer.skipped_steps, net.values) == (3, [1])


def test_every_setting_of_the_dynamic_scaler_has_its_effect():
    scaler = gluon_mp.DynamicLossScaler(
        16, growth_factor=4, backoff_factor=0.125, growth_interval=2, min_scale=4, max_scale=128
    )
    net = Weight()
    seen = scales(net, sgd(net, loss_scaler=scaler), [1, 1, 1, 1, 1, INF, 1, INF, INF, 1])
    assert seen == [16, 16, 64, 64, 128, 128, 16, 16, 4, 4]
    assert net.values == pytest.approx([0.3])


@pytest.mark.parametrize(
    ("settings", "parameters", "scale"),
    [
        (None, "float32", 1),
        (None, "float16", 65536),
        (None, "bfloat16", 1),
        ({"target_dtype": "float16"}, "float32", 65536),
        ({"target_dtype": "bfloat16"}, "float32", 1),
        ({"target_dtype": "bfloat16", "loss_scale": 128}, "float32", 128),
        ({"target_dtype": "float16", "opt_level": "O0"}, "float32", 1),
        ({"target_dtype": "float16", "opt_level": "O3"}, "float16", 1),
    ],
)
def test_the_default_follows_the_precision_even_if_amp_starts_late(settings, parameters, scale):
    net = Weight(parameters)
    trainer = sgd(net)
    if settings:
        amp.init(**settings)
    assert trainer.loss_scale == scale
    assert step(net, trainer, 0.5)
    assert net.values == pytest.approx([0.95], abs=2**-9)


@pytest.mark.parametrize(("choice", "scale"), [(None, 1), (" None", 1), (64, 64), ("64", 64)])
def test_a_fixed_scale_still_skips_a_non_finite_step(choice, scale):
    amp.init("bfloat16")
    net = Weight()
    trainer = sgd(net, loss_scaler=choice)
    assert [step(net, trainer, gradient) for gradient in (NAN, 1)] == [False, True]
    assert (trainer.loss_scale, net.values) == (scale, pytest.approx([0.9]))


def test_persistent_overflow_reaches_the_floor_then_names_the_first_bad_parameter(lowering):
    amp.init("float16")
    good, first, second = Weight(), Weight(), Weight()
    trainer = sgd(good, first, second)

    class All:
        def loss(self, gradient):
            return good.loss(1) + first.loss(gradient) + second.loss(gradient)

    scales(All(), trainer, [NAN] * 35)
    with pytest.raises(FloatingPointError, match=first.w.name):
        step(All(), trainer, NAN)
    assert (trainer.loss_scale, good.values, first.values) == (1, [1], [1])
    assert step(All(), trainer, 1)


def test_only_overflows_in_a_row_use_up_patience():
    net = Weight()
    trainer = sgd(net, loss_scaler=gluon_mp.NoLossScaler(patience=2))
    scales(net, trainer, [INF, 1, INF, 1, INF])
    with pytest.raises(FloatingPointError):
        step(net, trainer, INF)


@pytest.mark.parametrize(
    "settings",
    [
        {"init_scale": 0},
        {"init_scale": NAN},
        {"init_scale": 2.0**30},
        {"init_scale": "big"},
        {"growth_factor": 0.5},
        {"backoff_factor": 1},
        {"growth_interval": 2.5},
        {"min_scale": -1},
        {"max_scale": INF},
        {"patience": 0},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        gluon_mp.DynamicLossScaler(**settings)


@pytest.mark.parametrize("choice", ["dinamic", 0, True, gluon_mp.DynamicLossScaler])
def test_a_bad_choice_of_scaler_is_named(choice):
    with pytest.raises(ValueError, match="loss_scaler must be"):
        sgd(Weight(), loss_scaler=choice)
