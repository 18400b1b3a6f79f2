"""Writes quantised checkpoints from each format's description, one entry at a time.

tests/checkpoints/test_libraries.py has files that the libraries themselves wrote.
"""

import json

import jax.numpy as jnp
import numpy as np

import oracles

_NAMES = {"bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}


def save(path, tensors):
    """safetensors' own writer takes no fp8 from NumPy."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, x in tensors.items():
        dtype = _NAMES.get(x.dtype.name, f"{x.dtype.kind.upper()}{8 * x.itemsize}")
        offsets = [len(data), len(data) + x.nbytes]
        header[name], data = (
            {"dtype": dtype, "shape": x.shape, "data_offsets": offsets},
            data + x.tobytes(),
        )
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write(folder, tensors, config=None):
    save(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))


def _words(codes, bits=4, order=range(8)):
    """int32s along the last axis."""
    codes = codes.reshape(*codes.shape[:-1], -1, 32 // bits).astype("uint32")
    return sum(codes[..., i] << bits * n for n, i in enumerate(order[: 32 // bits])).view("int32")


def _integers(inputs, outputs, group_size, bits=4):
    generator, groups = np.random.default_rng(inputs + outputs), -(-inputs // group_size)
    codes, zeros = (generator.integers(2**bits, size=(n, outputs)) for n in (inputs, groups))
    scales = generator.uniform(0.2, 0.6, zeros.shape) / 2**bits
    return codes, zeros, scales.astype("float16")


# Each gives a layer's tensors by the ends of their names, the [K, N] matrix, and the config.


def gptq(inputs, outputs, group_size=16, bits=4, shuffles=False, writer="autogptq"):
    codes, zeros, scales = _integers(inputs, outputs, group_size, bits)
    index = np.arange(inputs, dtype="int32") // group_size
    index = np.random.default_rng(0).permutation(index) if shuffles else index
    stored = {
        "autogptq": _words((zeros - 1) % 2**bits, bits),
        "gptqmodel": _words(zeros, bits) - _words(np.ones_like(zeros), bits),
        "version 2": _words(zeros, bits),
    }
    parts = {"qweight": _words(codes.T, bits).T, "qzeros": stored[writer], "scales": scales}
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size}
    config |= {"checkpoint_format": "gptq_v2"} if writer == "version 2" else {}
    config |= {"meta": {"quantizer": [f"{writer}:2.0"]}}
    return parts | {"g_idx": index}, (codes - zeros[index]) * np.float64(scales[index]), config


def awq(inputs, outputs):
    codes, zeros, scales = _integers(inputs, outputs, 16)
    values, points = (_words(x, order=[0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
    config = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM"}
    w = (codes - zeros.repeat(16, 0)) * np.float64(scales.repeat(16, 0))
    return {"qweight": values, "qzeros": points, "scales": scales}, w, config


def compressed_tensors(inputs, outputs, shuffles=False):
    codes, zeros, scales = _integers(inputs, outputs, 16)
    index = np.arange(inputs, dtype="int32") // 16
    index = np.random.default_rng(0).permutation(index) if shuffles else index
    parts = {"packed": _words(codes.T), "scale": scales.T, "zero_point": _words(zeros).T}
    parts |= {"shape": np.array([outputs, inputs])} | ({"g_idx": index} if shuffles else {})
    groups = {"group_0": {"weights": {"num_bits": 4, "group_size": 16, "strategy": "group"}}}
    config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }
    w = (codes - zeros[index]) * np.float64(scales[index])
    return {f"weight_{name}": x for name, x in parts.items()}, w, config


def bitsandbytes(inputs, outputs):
    codes = _integers(inputs, outputs, inputs)[0].ravel().astype("uint8")
    absmax = np.random.default_rng(0).uniform(0.2, 0.6, -(-codes.size // 64)).astype("float32")
    state = {"quant_type": "nf4", "blocksize": 64, "shape": [outputs, inputs], "dtype": "float32"}
    parts = {
        "weight": (codes[::2] * 16 + codes[1::2])[:, None],
        "weight.absmax": absmax,
        "weight.quant_map": np.float32(oracles.CODES["nf4"]),
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), "uint8"),
    }
    w = oracles.CODES["nf4"][codes] * absmax.repeat(64)[: codes.size]
    return parts, w.reshape(outputs, inputs).T, {"quant_method": "bitsandbytes"}


def block_fp8(inputs, outputs):
    generator = np.random.default_rng(0)
    values = generator.normal(0, 50, (outputs, inputs)).astype(jnp.float8_e4m3fn)
    scales = generator.uniform(0.002, 0.004, (-(-outputs // 16), -(-inputs // 32))).astype("f")
    w = np.float64(values) * np.kron(scales, np.ones((16, 32)))[:outputs, :inputs]
    config = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    return {"weight": values, "weight_scale_inv": scales}, w.T, config
