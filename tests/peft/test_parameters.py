"""Folders with `target_parameters`, written by hand. flax/test_moe_blocks.py runs PEFT."""

import json
import re

import jax
import numpy as np
import pytest
import safetensors.numpy

from accuracy import assert_close, assert_same_bits, normal
from jax_fused import peft

pytestmark = pytest.mark.usefixtures("in_full_precision")

MLP, QUERY = "model.layers.0.mlp", "model.layers.0.q_proj"
GATE_UP, DOWN = f"{MLP}.experts.gate_up_proj", f"{MLP}.experts.down_proj"
EXPERTS, RANK = 3, 2
# Each key's rows of lora_A, inputs and outputs.
KEYS = {
    f"{MLP}.experts.base_layer": (EXPERTS * RANK, 8, 10),
    f"{MLP}.experts": (EXPERTS * RANK, 5, 8),
    f"{MLP}.gate": (RANK, 8, EXPERTS),
    QUERY: (RANK, 8, 8),
}
ONLY_DOWN = {f"{MLP}.experts": (EXPERTS * RANK, 8, 8)}
CONFIG = {"peft_type": "LORA", "peft_version": "0.22.0", "r": RANK, "lora_alpha": 3}
CONFIG |= {"target_modules": ["q_proj"]}
CONFIG |= {"target_parameters": ["down_proj", "gate.weight", "gate_up_proj"]}


def write(folder, keys=KEYS, **changes):
    tensors = {}
    for i, (key, (rows, inputs, outputs)) in enumerate(keys.items()):
        tensors[f"base_model.model.{key}.lora_A.weight"] = normal(2 * i, (rows, inputs))
        tensors[f"base_model.model.{key}.lora_B.weight"] = normal(2 * i + 1, (outputs, rows))
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG | changes))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return tensors


def update(tensors, key):
    """[E, lora_A's width, lora_B's height]."""
    a, b = (tensors[f"base_model.model.{key}.lora_{x}.weight"] for x in "AB")
    return np.stack([b[:, e::EXPERTS] @ a[e * RANK :][:RANK] for e in range(EXPERTS)]).mT


def experts(inputs, outputs, count=EXPERTS, rank=RANK, scale=1.0):
    return peft.ExpertLoRA(
        normal(0, (count, inputs, rank)), normal(1, (count, rank, outputs)), scale
    )


@pytest.mark.parametrize("modules", [["q_proj"], ".*q_proj", "all-linear"])
def test_each_key_gets_its_parameter(tmp_path, modules):
    tensors = write(tmp_path, target_modules=modules, alpha_pattern={r".*\.gate_up_proj": 5})
    layers = peft.load(tmp_path).layers
    assert {name: (type(x), x.scale) for name, x in layers.items()} == {
        GATE_UP: (peft.ExpertLoRA, 2.5),
        DOWN: (peft.ExpertLoRA, 1.5),
        f"{MLP}.gate.weight": (peft.LoRA, 1.5),
        QUERY: (peft.LoRA, 1.5),
    }
    for name, key in zip((GATE_UP, DOWN), KEYS, strict=False):
        assert_close(layers[name].a @ layers[name].b, update(tensors, key))


def test_a_layer_is_a_grouped_matmul_that_exports(tmp_path):
    tensors, x, weight = write(tmp_path), normal(20, (4, 5)), normal(21, (EXPERTS, 8, 5))
    adapter = peft.load(tmp_path)
    arguments = adapter.layers[DOWN], x, adapter.base_weight(weight), np.int32([1, 0, 3])
    exported = jax.export.export(jax.jit(lambda layer, *arrays: layer(*arrays)))(*arguments)
    merged = weight.mT + 1.5 * update(tensors, f"{MLP}.experts")
    expected = np.einsum("mk,mkn->mn", x, merged[[0, 2, 2, 2]])
    assert_close(jax.export.deserialize(exported.serialize()).call(*arguments), expected)


def test_saving_what_was_loaded_loses_nothing(tmp_path):
    tensors = write(tmp_path, alpha_pattern={"down_proj": 0.7})
    adapter = peft.load(tmp_path)
    peft.save(tmp_path, adapter.layers, config=adapter.config)
    assert_same_bits(safetensors.numpy.load_file(tmp_path / "adapter_model.safetensors"), tensors)
    assert_same_bits(peft.load(tmp_path).layers, adapter.layers)
    peft.save(tmp_path, {QUERY: adapter.layers[QUERY]}, config=adapter.config)
    assert peft.load(tmp_path).config["target_parameters"] is None


@pytest.mark.parametrize(
    "layers",
    [
        {DOWN: experts(8, 8, count=1)},
        {GATE_UP: experts(8, 8, rank=3, scale=0.25), DOWN: experts(4, 8), "b.w": experts(2, 3)},
        {"experts.down_proj": experts(4, 8), "experts.up_proj": experts(8, 4, rank=1)},
    ],
    ids=["one expert", "two ranks", "no gate"],
)
def test_new_layers_come_back(tmp_path, layers):
    peft.save(tmp_path, layers)
    assert_same_bits(peft.load(tmp_path).layers, layers)


@pytest.mark.parametrize("version", [None, "0.18.1", "0.19.0"])
def test_a_folder_with_inputs_and_outputs_swapped(tmp_path, version):
    keys = {k: (r, n, m) if "experts" in k else (r, m, n) for k, (r, m, n) in KEYS.items()}
    tensors = write(tmp_path, keys, peft_version=version)
    adapter = peft.load(tmp_path)
    peft.save(tmp_path, {DOWN: adapter.layers[DOWN]}, config=adapter.config)
    for layer in (adapter.layers[DOWN], peft.load(tmp_path).layers[DOWN]):
        assert_close(layer.a @ layer.b, update(tensors, f"{MLP}.experts").mT)


def test_an_old_folder_that_is_the_right_way_round(tmp_path):
    tensors = write(tmp_path, peft_version=None)
    layer = peft.load(tmp_path).layers[DOWN]
    assert_close(layer.a @ layer.b, update(tensors, f"{MLP}.experts"))


def test_the_layout_of_a_base_weight(tmp_path):
    write(tmp_path)
    adapter, w = peft.load(tmp_path), normal(0, (EXPERTS, 8, 10))
    for stored in (w, w.mT):
        np.testing.assert_array_equal(adapter.base_weight(stored, GATE_UP), w)
    np.testing.assert_array_equal(adapter.base_weight(w[0, :, :8]), w[0, :, :8].T)
    with pytest.raises(ValueError, match=r"\[E, K, N\] = \(3, 5, 8\), but the weight is"):
        adapter.base_weight(w, DOWN)

    write(tmp_path, ONLY_DOWN, target_parameters=["down_proj"])
    adapter, w = peft.load(tmp_path), w[..., :8]
    with pytest.raises(ValueError, match=r"not known.*fan_in_fan_out=True for \[E, K, N\]"):
        adapter.base_weight(w, DOWN)
    np.testing.assert_array_equal(adapter.base_weight(w, fan_in_fan_out=False), w.mT)


@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        (KEYS, {"target_parameters": "down_proj"}, "It must be a list of names"),
        (KEYS, {"r": 4, "rank_pattern": {"q_proj": 2}}, "no multiple of the rank 4"),
        (KEYS, {"r": 1, "rank_pattern": {"down_proj": 2}}, "does not fit its down_proj's"),
        (KEYS, {"target_parameters": ["experts.down_proj"]}, "has tensors for 2 of its"),
        (KEYS, {"target_parameters": ["experts.a", "experts.b"]}, "the order of"),
        (ONLY_DOWN, {}, "has tensors for 1 of its parameters"),
        (ONLY_DOWN, {"target_parameters": ["down_proj"], "peft_version": None}, "before 0.19.1"),
        ({"experts.base_layer": (6, 8, 8)}, {}, "a wrapper round it has none"),
        ({"k_proj": (2, 8, 8)}, {"target_parameters": ["a.b"]}, "target_modules leaves it out"),
    ],
)
def test_a_folder_that_cannot_be_read_for_certain(tmp_path, keys, changes, message):
    write(tmp_path, keys, **changes)
    with pytest.raises(ValueError, match=re.escape(message)):
        peft.load(tmp_path)


LINEAR = normal(0, (8, 2)), normal(1, (2, 8))


@pytest.mark.parametrize(
    ("layers", "config", "message"),
    [
        ({DOWN: peft.ExpertLoRA(*LINEAR)}, None, "must be [E, K, r] and [E, r, N]"),
        ({DOWN: experts(4, 8), QUERY: peft.DoRA(*LINEAR, normal(2, 8))}, None, "DoRA and Expert"),
        ({DOWN: experts(4, 8)}, {"lora_dropout": 0.1}, "lora_dropout, which PEFT refuses"),
        ({DOWN: experts(4, 8), f"{MLP}.experts": peft.LoRA(*LINEAR)}, None, "has no adapter"),
        ({"down_proj": experts(4, 8)}, None, "must be a parameter of a module"),
        ({"m.a": experts(4, 8), "m.b": experts(4, 8)}, None, "the order of m.a and m.b"),
        ({GATE_UP: experts(10, 8), DOWN: experts(8, 5)}, None, "inputs and outputs swapped"),
    ],
)
def test_what_peft_could_not_load_is_not_saved(tmp_path, layers, config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        peft.save(tmp_path, layers, config=config)
    assert not any(tmp_path.iterdir())
