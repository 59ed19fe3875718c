import itertools

import mxnet as mx
import numpy as np
import pytest

from gluon_mp import amp
from gluon_mp._mxnet.registry import registered_name
from gluon_mp._policy import table
from gluon_mp._policy.levels import make_policy
from gluon_mp._policy.rules import Setting, decide

REGISTERED = {registered_name(op) for op in mx.operator.get_all_registered_operators()}
# A backward operator takes the dtypes of its forward one.
FORWARD = {op for op in REGISTERED if "backward" not in op and "gluon_mp" not in op}


def test_every_registered_operator_has_exactly_one_kind():
    assert set(table.KINDS) == FORWARD
    for a, b in itertools.combinations(table._GROUPS.values(), 2):
        assert not a & b


def test_every_other_list_names_real_operators():
    lists = (table.EXACT, table.NEVER_CAST, table.LOSS_HEADS, table.GPU_KERNELS, table.IN_PLACE)
    assert set().union(*lists) <= FORWARD


@pytest.mark.parametrize(
    "dtype, on_gpu", [("bfloat16", False), ("float16", False), ("float16", True)]
)
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_reductions_and_losses_compute_in_fp32_at_every_level(dtype, on_gpu, level):
    setting = Setting(make_policy(dtype, level), on_gpu=on_gpu)
    for op in FORWARD:
        assert decide(op, {}, [dtype], setting).compute in (dtype, "float32")
    wide = "sum mean norm softmax log_softmax LayerNorm CTCLoss SoftmaxOutput _np_sum _npi_mean"
    for op in [*wide.split(), "an operator from another library"]:
        assert decide(op, {}, [dtype], setting).compute == "float32"


def test_bfloat16_on_a_gpu_is_refused():
    with pytest.raises(ValueError, match="no bfloat16 operators on a GPU"):
        decide("Convolution", {}, ["float32"] * 2, Setting(make_policy("bf16"), on_gpu=True))


def test_the_public_lists_cover_the_table_once(dtype):
    kinds = (
        amp.list_lp16_ops,
        amp.list_fp32_ops,
        amp.list_lp16_fp32_ops,
        amp.list_widest_type_cast,
    )
    assert sorted(op for listed in kinds for op in listed(dtype)) == sorted(FORWARD)
    assert "Convolution" in amp.list_lp16_ops(np.float16)
    assert ("Activation", "act_type", ["sigmoid", "softrelu"]) in amp.list_conditional_fp32_ops(
        dtype
    )
    assert "SoftmaxOutput" in amp.list_loss_output_functions(dtype)
    assert "gamma" in amp.list_lp16_use_fp32_params(dtype)["BatchNorm"]
