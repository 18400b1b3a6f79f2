"""A kernel's declaration: its config, and the arrays that it takes."""

import dataclasses
import pkgutil

import jax
import pytest

import accuracy
import jax_fused
from catalog import CONV, SCAN, with_gradients
from declared import declared_kernels
from jax_fused._gemm.configs import SPLIT_K
from jax_fused._kernel.launch import launch, like
from jax_fused._ops.scan.conv import configs
from jax_fused._runtime import targets
from jax_fused._runtime.settings import Backend, Settings
from pretended_gpus import Device
from programs import lowered_for


def test_each_kernel_is_declared_once_and_takes_a_grid_and_a_config():
    kernels = declared_kernels()
    assert len({kernel.name for kernel in kernels}) == len(kernels) > 20
    for kernel in kernels:
        assert {"grid", "config"} <= set(pkgutil.resolve_name(kernel.source).arg_names)


def test_an_override_reaches_its_kernel_in_a_later_backward_pass(calls_lowered):
    def overridden(**arrays):
        with (
            configs.BACKWARD_INPUTS.override(block_d=2),
            configs.BACKWARD_INPUTS.override(block_t=1),
        ):
            return CONV.using("triton")(**arrays)

    for function in (overridden, CONV.using("triton")):
        lowered_for("sm_80", with_gradients(function), CONV.inputs("float32"))
    tiles = [(call.config.block_t, call.config.block_d) for call in calls_lowered]
    assert tiles == [(8, 8), (8, 8), (1, 2), (8, 8), (8, 8), (8, 8)]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [({"depth": 8}, TypeError, "depth"), ({"k_per_split": 3}, ValueError, "multiple of block_k")],
)
def test_an_override_that_the_config_cannot_hold_is_refused(fields, error, message):
    with SPLIT_K.override(**fields), pytest.raises(error, match=message):
        jax_fused.lora_matmul(**accuracy.lora_inputs((1,), 8, 8, 2), implementation="interpret")


def test_an_array_that_the_kernel_lacks_is_named():
    backend, x = Backend(targets.TARGETS["sm_80"], Settings()), jax.numpy.ones((1, 8))
    config = configs.STEP.config(backend, x.shape)
    with pytest.raises(TypeError, match="causal_conv1d_step takes no array 'bais'"):
        jax.jit(lambda: launch(configs.STEP, backend, config, (1,), {"bais": x}, {"y": like(x)}))()


def test_a_gpu_with_fewer_sms_splits_time_less(calls_lowered, monkeypatch):
    arrays = jax.eval_shape(lambda: accuracy.scan_inputs(1, 8192, 256, 16))
    for sms in (132, 16):
        target = dataclasses.replace(targets.TARGETS["sm_90"], sms=sms)
        monkeypatch.setitem(targets.TARGETS, "sm_90", target)
        lowered_for("sm_90", SCAN.using("triton"), **arrays)
    many, few = (x.grid.shape[1] for x in calls_lowered if x.name.endswith("forward"))
    assert many > few > 1


def test_this_hosts_target_has_its_smallest_gpus_sms(monkeypatch):
    devices = [Device(0, "9.0", "H100 SXM", 132), Device(1, "9.0", "H100 PCIe", 114)]
    monkeypatch.setattr(targets, "local_gpus", lambda _: devices)
    assert targets.local_target("cuda").sms == 114
