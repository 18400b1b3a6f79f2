"""`checkpoints.load`: each scheme, each way to lay out a folder, and each kind of damage."""

import functools
import json

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import oracles
import quantized_folders as folders
from accuracy import assert_same_bits, normal
from jax_fused import checkpoints, dequantize
from programs import python

SCHEMES = {
    "gptq": folders.gptq,
    "gptq, shuffled": functools.partial(folders.gptq, shuffles=True),
    "gptq, a short last group": functools.partial(folders.gptq, group_size=32),
    "gptq, 8 bits": functools.partial(folders.gptq, bits=8),
    "gptq, with borrows": functools.partial(folders.gptq, writer="gptqmodel"),
    "gptq, version 2": functools.partial(folders.gptq, writer="version 2"),
    "awq": folders.awq,
    "compressed-tensors": folders.compressed_tensors,
    "compressed-tensors, shuffled": functools.partial(folders.compressed_tensors, shuffles=True),
    "bitsandbytes": folders.bitsandbytes,
    "fp8": folders.block_fp8,
}
PLAIN = {
    "norm.weight": normal(0, 8, "bfloat16"),
    "up.bias": normal(1, 40),
    "step": np.int64(7)[...],
}


def layer(scheme="gptq"):
    parts, w, config = SCHEMES[scheme](48, 40)
    return PLAIN | {f"up.{end}": x for end, x in parts.items()}, w, config


def assert_loads(folder, w):
    loaded = dict(checkpoints.load(folder))
    np.testing.assert_allclose(dequantize(loaded.pop("up.weight")), w, rtol=1e-5)
    assert_same_bits(loaded, PLAIN)


def write_shards(folder, has_index=True):
    tensors, w, config = layer()
    folders.write(folder, {}, config)
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        own = {name: x.copy(order="C") for name, x in tensors.items() if places[name] == file}
        safetensors.numpy.save_file(own, folder / file)
    if has_index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return w


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme(tmp_path, scheme):
    tensors, w, config = layer(scheme)
    folders.write(tmp_path, tensors, config)
    assert_loads(tmp_path, w)
    loaded = checkpoints.load(str(tmp_path))["up.weight"]
    assert loaded.values.nbytes == w.size // (1 if "8" in scheme else 2)
    assert (loaded.group_index is not None) == scheme.endswith("shuffled")


def test_bits_with_a_decimal_point(tmp_path):
    tensors, w, config = layer()
    folders.write(tmp_path, tensors, config | {"bits": 4.0})
    assert_loads(tmp_path, w)


def test_gpt_oss_experts(tmp_path):
    generator = np.random.default_rng(0)
    blocks = generator.integers(256, size=(3, 6, 2, 16), dtype="uint8")
    scales = generator.integers(110, 130, (3, 6, 2), "uint8")
    folders.write(
        tmp_path, {"down_blocks": blocks, "down_scales": scales}, {"quant_method": "mxfp4"}
    )
    values = oracles.CODES["mxfp4"][np.stack([blocks % 16, blocks // 16], -1)]
    w = (values * 2.0 ** (scales - 127.0)[..., None, None]).reshape(3, 6, 64).swapaxes(1, 2)
    np.testing.assert_array_equal(dequantize(checkpoints.load(tmp_path)["down.weight"]), w)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_layer_may_lie_in_several_shards(tmp_path, has_index):
    w = write_shards(tmp_path, has_index)
    for stray in ("._model-00001-of-00003.safetensors", "adapter_model.safetensors"):
        (tmp_path / stray).write_text("something else")
    assert_loads(tmp_path, w)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_autogptqs_own_names_for_its_files(tmp_path, encoding):
    tensors, w, _ = layer()
    folders.save(tmp_path / "gptq_model-4bit-16g.safetensors", tensors)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 16}', encoding)
    assert_loads(tmp_path, w)


def test_only_what_is_looked_up_is_read(tmp_path, monkeypatch):
    write_shards(tmp_path)
    sizes, read = [], np.fromfile
    monkeypatch.setattr(np, "fromfile", lambda *x, **y: sizes.append(x[2]) or read(*x, **y))
    loaded = checkpoints.load(tmp_path)
    assert (len(loaded), "up.weight" in loaded, "up.qweight" in loaded) == (4, True, False)
    assert (loaded["up.bias"].size, sizes) == (40, [40])


@pytest.mark.integration
def test_it_needs_no_other_library(tmp_path):
    write_shards(tmp_path)
    script = """
        import jax_fused
        dict(jax_fused.checkpoints.load(sys.argv[1]))
        assert not {"torch", "safetensors", "transformers"} & set(sys.modules)"""
    python(script, tmp_path)


def test_a_file_that_is_cut_anywhere_is_named(tmp_path):
    tensors, _, config = layer()
    folders.write(tmp_path, tensors, config)
    whole, opened = (tmp_path / "model.safetensors").read_bytes(), checkpoints.load(tmp_path)
    for length in [0, 3, *range(8, len(whole), 37), len(whole) - 1]:
        (tmp_path / "model.safetensors").write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"model\.safetensors is cut short"):
            checkpoints.load(tmp_path)
    with pytest.raises(ValueError, match="changed since it was opened"):
        opened["up.weight"]


SHARD, INDEX = "model-00002-of-00003.safetensors", "model.safetensors.index.json"


def replace(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / SHARD).unlink(), f"{SHARD} is missing"),
        (lambda f: [(f / x).unlink() for x in (SHARD, INDEX)], f"{SHARD} is missing"),
        (lambda f: (f / SHARD).write_text("version https://git-lfs"), "only a Git LFS pointer"),
        (lambda f: (f / SHARD).write_text("<html>Not found</html>"), "is not safetensors"),
        (lambda f: replace(f / SHARD, b'"F32"', b'"F16"'), "offsets of up.bias do not fit"),
        (lambda f: replace(f / SHARD, b'"F32"', b'"F4" '), "dtype F4, which is not supported"),
        (lambda f: replace(f / SHARD, b"up.bias", b"up.bies"), "lacks up.bias, which"),
        (lambda f: replace(f / INDEX, b'"model-00002', b'"../model-00002'), "no file of this"),
        (lambda f: (f / INDEX).write_text("{"), "index.json is cut short or is not JSON"),
        (lambda f: (f / "config.json").write_text("[]"), "config.json holds a list"),
        (
            lambda f: (f / "config.json").unlink(),
            "quantised layer, but fits no scheme that a config names",
        ),
        (lambda f: [x.unlink() for x in list(f.glob("model*"))], "no model in .safetensors"),
    ],
)
def test_a_damaged_folder_is_named(tmp_path, damage, message):
    write_shards(tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=message):
        checkpoints.load(tmp_path)


@pytest.mark.parametrize(
    ("scheme", "settings", "parts", "message"),
    [
        ("gptq", {"quant_method": "hqq"}, {}, "quant_method='hqq'"),
        ("gptq", {"bits": 3}, {}, "bits=3"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "checkpoint_format='marlin'"),
        ("gptq", {"bits": 8}, {}, "qweight, transposed, is int32"),
        ("gptq", {"group_size": 8}, {}, "array of scales"),
        ("gptq", {"quant_method": "awq"}, {"g_idx": None}, "qweight is int32"),
        ("gptq", {}, {"qzeros": None}, "up.qzeros is missing"),
        ("gptq", {}, {"qweight": None}, "part of a quantised layer, but fits no layer of gptq"),
        ("gptq", {}, {"g_idx": np.full(48, 3, "i4")}, r"outside \[0, 3\)"),
        ("gptq", {"desc_act": True}, {"g_idx": None}, "up.g_idx is missing"),
        ("awq", {"version": "gemv"}, {}, "version='gemv'"),
        ("compressed-tensors", {"format": "marlin-24"}, {}, "format='marlin-24'"),
        ("compressed-tensors", {"transform_config": {"u": 1}}, {}, "transform_config"),
        ("compressed-tensors", {"config_groups": ["all"]}, {}, "field of the wrong type"),
        ("bitsandbytes", {}, {"weight.quant_map": np.ones(16, "f")}, "not that of nf4"),
        ("bitsandbytes", {}, {"weight.absmax": np.ones(3, "f")}, r"absmax is float32\[3\]"),
        ("fp8", {}, {"weight_scale_inv": None}, "up.weight .* fits no layer of fp8"),
        ("fp8", {"weight_block_size": [128, 128]}, {}, r"scale is float32\[3, 2\]"),
        ("fp8", {}, {"weight": np.ones((40, 48), jnp.float8_e5m2)}, "weight is float8_e5m2"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, scheme, settings, parts, message):
    tensors, _, config = layer(scheme)
    tensors |= {f"up.{end}": x for end, x in parts.items()}
    folders.write(tmp_path, {k: x for k, x in tensors.items() if x is not None}, config | settings)
    with pytest.raises(ValueError, match=message):
        dict(checkpoints.load(tmp_path))


def test_a_path_that_is_no_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="is no folder"):
        checkpoints.load(tmp_path / "model.safetensors")
