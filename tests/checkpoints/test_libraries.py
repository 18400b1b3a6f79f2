"""Each format against files and values from its own library. `make test-llama` runs these."""

import importlib
import json
import pathlib
import sys
import types

import jax
import numpy as np
import pytest

import llama_checkpoint
import tiny_llama
from accuracy import assert_close
from jax_fused import QuantizedWeight, checkpoints, dequantize, moe_mlp

pytestmark = [pytest.mark.checkpoint, pytest.mark.usefixtures("in_full_precision")]

SIZES = {"hidden_size": 96, "intermediate_size": 160}  # Blocks of 64 then run over rows' ends.


@pytest.fixture
def torch():
    module = importlib.import_module("torch")
    module.manual_seed(0)
    with module.no_grad():
        yield module


@pytest.fixture
def llama(torch):
    import transformers

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny_llama.CONFIG | SIZES))
    for parameter in model.parameters():
        parameter.normal_(0.02, 0.1).mul_(torch.rand_like(parameter[..., :1]) + 0.5)
    return model.eval()


@pytest.fixture
def packer(monkeypatch):
    """Imports one module of AutoGPTQ or AutoAWQ, without the packages above it."""

    def load(*names):
        for name in names:
            parts = name.split(".")
            for depth in range(1, len(parts)):
                package = types.ModuleType(".".join(parts[:depth]))
                package.__path__ = [str(pathlib.Path(sys.prefix, "packers", *parts[:depth]))]
                monkeypatch.setitem(sys.modules, package.__name__, package)
        return map(importlib.import_module, names)

    return load


def projections(model):
    return {name: x for name, x in model.named_modules() if name.endswith("_proj")}


def assert_same_weights(folder, expected, tolerance=1e-6):
    """`expected` are [N, K], by the layer's name. The libraries may round them to 16 bits."""
    loaded = checkpoints.load(folder)
    assert {x for x in loaded if isinstance(loaded[x], QuantizedWeight)} == {
        f"{x}.weight" for x in expected
    }
    for name, w in expected.items():
        actual = dequantize(loaded[f"{name}.weight"])
        np.testing.assert_allclose(actual, w.float().numpy().swapaxes(-1, -2), rtol=tolerance)


def save_layer(folder, parts, config):
    import safetensors.torch

    tensors = {f"up.{name}": x.contiguous() for name, x in parts.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))


@pytest.mark.parametrize(
    ("kind", "is_double", "storage"),
    [("nf4", True, "uint8"), ("nf4", False, "bfloat16"), ("fp4", True, "float32")],
)
def test_bitsandbytes_in_4_bits(torch, llama, tmp_path, kind, is_double, storage):
    import bitsandbytes.functional
    import transformers

    llama.save_pretrained(tmp_path / "plain")
    options = {"quant_type": kind, "use_double_quant": is_double, "quant_storage": storage}
    options = {f"bnb_4bit_{name}": x for name, x in options.items()}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    model = llama.from_pretrained(tmp_path / "plain", quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    expected = {
        name: bitsandbytes.functional.dequantize_4bit(x.weight.data, x.weight.quant_state)
        for name, x in projections(model).items()
    }
    assert_same_weights(tmp_path, expected, 1e-4)  # Its FP4 has 0.0052083 for 1 / 192.

    for name, layer in projections(llama).items():
        layer.weight.copy_(expected[name])
    ours, weights = llama_checkpoint.load_model(tmp_path, "float32")
    tokens = torch.arange(40)[None]
    assert_close(jax.jit(ours)({}, weights, tokens.numpy()), llama(tokens).logits.numpy(), 1e-4)


def test_bitsandbytes_in_8_bits(llama, tmp_path):
    import bitsandbytes.functional
    import transformers

    llama.save_pretrained(tmp_path / "plain")
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    model = llama.from_pretrained(tmp_path / "plain", quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path)
    restore = bitsandbytes.functional.int8_vectorwise_dequant
    expected = {k: restore(x.weight.data, x.weight.SCB) for k, x in projections(model).items()}
    assert_same_weights(tmp_path, expected)


@pytest.mark.parametrize(
    ("bits", "group_size", "reorders"),
    [(4, 32, True), (4, 64, False), (4, -1, False), (8, 32, True)],
)
def test_autogptq(torch, packer, tmp_path, monkeypatch, bits, group_size, reorders):
    names = "quantization.gptq", "nn_modules.qlinear.qlinear_cuda"
    solver, layers = packer(*(f"auto_gptq.{name}" for name in names))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    linear = torch.nn.Linear(160, 64, bias=False)
    gptq = solver.GPTQ(linear)
    gptq.quantizer.configure(bits, perchannel=True, sym=False)
    gptq.add_batch(torch.randn(1, 400, 160) * torch.rand(160), torch.zeros(1))
    solution = gptq.fasterquant(group_size=group_size, actorder=reorders)
    layer = layers.QuantLinear(bits, group_size, 160, 64, False, weight_dtype=torch.float32)
    layer.pack(linear, *solution)
    config = {"bits": bits, "group_size": group_size, "desc_act": reorders, "sym": False}
    save_layer(tmp_path, layer.state_dict(), config | {"quant_method": "gptq"})
    assert_same_weights(tmp_path, {"up": linear.weight}, 1e-5)
    assert (checkpoints.load(tmp_path)["up.weight"].group_index is not None) == reorders


def test_autoawq(torch, packer, tmp_path):
    import transformers

    layers, packing = packer("awq.modules.linear.gemm", "awq.utils.packing_utils")
    linear, zeros = torch.nn.Linear(96, 64, bias=False), torch.randint(16, (3, 64))
    scales = torch.rand(3, 64).half() + 0.5
    steps = torch.randint(16, (96, 64)) - zeros.repeat_interleave(32, 0)
    linear.weight.copy_((steps * scales.repeat_interleave(32, 0)).T)
    layer = layers.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales, zeros=zeros)
    save_layer(tmp_path, layer.state_dict(), transformers.AwqConfig(4, 32).to_dict())
    expected = packing.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32)
    assert_same_weights(tmp_path, {"up": expected.T})


COMPRESSED = {
    "int4": {"num_bits": 4, "group_size": 32},
    "int4 with zeros": {"num_bits": 4, "group_size": 16, "symmetric": False},
    "int4 by channel": {"num_bits": 4, "strategy": "channel", "symmetric": False},
    "int8 with zeros": {"num_bits": 8, "group_size": 32, "symmetric": False},
    **dict.fromkeys(["W8A8", "FP8", "FP8_DYNAMIC", "MXFP4A16", "NVFP4A16"]),
    "FP8_BLOCK": None,
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors(torch, llama, tmp_path, name):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    scheme = {"targets": ["Linear"], "weights": COMPRESSED[name]}
    groups = {"group_0": scheme} if COMPRESSED[name] else {name: ["Linear"]}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(llama, config)
    expected = {}
    for path, layer in projections(llama).items():
        kind, scales = layer.quantization_scheme.weights, layer.weight_scale
        scales.copy_(2.0 ** torch.randint(-6, -3, scales.shape))  # In place of a calibration.
        zeros, whole = (getattr(layer, f"weight_{x}", None) for x in ("zero_point", "global_scale"))
        if zeros is not None:
            zeros.copy_(torch.randint(-3, 4, zeros.shape) * (not kind.symmetric))
        if whole is not None:
            whole.fill_(0.75)
        w = layer.weight.clone()
        expected[path] = fake_quantize(w, scales, zeros, kind, global_scale=whole)
    compressor = ModelCompressor.from_pretrained_model(llama)
    compressor.compress_model(llama)
    llama.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_same_weights(tmp_path, expected)


def test_block_fp8_of_transformers(torch, tmp_path):
    import transformers
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 64))
    owner = types.SimpleNamespace(quantization_config=config)
    parts = Fp8Quantize(owner).convert({"weight": [torch.randn(96, 128) * torch.rand(96, 1)]})
    values, scales = parts.values()
    save_layer(tmp_path, {"weight": values, "weight_scale_inv": scales}, config.to_dict())
    assert_same_weights(tmp_path, {"up": Fp8Dequantize(owner)._dequantize_one(values, scales)})


def test_gpt_oss_experts_of_transformers(torch, tmp_path):
    """Its quantiser needs a GPU, so the codes are random. The experts run as the docs show."""
    import transformers
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    config = transformers.GptOssConfig(hidden_size=64, intermediate_size=32, num_local_experts=3)
    experts, tensors = GptOssExperts(config), {}
    for name in ("gate_up_proj", "down_proj"):
        _, inputs, outputs = getattr(experts, name).shape
        blocks = torch.randint(256, (3, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 126, blocks.shape[:-1], dtype=torch.uint8)
        getattr(experts, name).copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[f"{name}_bias"] = getattr(experts, f"{name}_bias").normal_().data
    save_layer(tmp_path, tensors, transformers.Mxfp4Config().to_dict())

    loaded, gate_first = checkpoints.load(tmp_path), np.r_[0:64:2, 1:64:2]
    routed = torch.randn(5, 64), torch.arange(10).reshape(5, 2) % 3, torch.rand(5, 2)
    y = moe_mlp(
        *(x.numpy() for x in routed),
        loaded["up.gate_up_proj.weight"].take_columns(gate_first),
        loaded["up.down_proj.weight"],
        gate_up_bias=loaded["up.gate_up_proj_bias"][:, gate_first],
        down_bias=loaded["up.down_proj_bias"],
        activation="gpt_oss",
    )
    assert_close(y, experts(*routed).numpy())
