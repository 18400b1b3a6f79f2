import jax
import numpy as np
import pytest

from accuracy import assert_close, normal
from jax_fused import peft

UP, QUERY = "model.layers.1.mlp.up_proj", "model.layers.0.attn.q"


def lora(rank, scale=1.0, inputs=8, dtype="float32"):
    return peft.LoRA(normal(rank, (inputs, rank), dtype), normal(rank + 9, (rank, 6), dtype), scale)


@pytest.fixture
def saved(tmp_path):
    def save(*adapters):
        for i, layers in enumerate(adapters):
            peft.save(tmp_path / str(i), layers)
        return [tmp_path / str(i) for i in range(len(adapters))]

    return save


def test_each_token_gets_what_its_own_folder_gives(saved, in_full_precision):
    adapters = [{UP: lora(3, 0.5)}, {UP: lora(1, -2.0, dtype="float16"), "head": lora(2)}]
    first, second = saved(*adapters)
    stacks = peft.stack([first, peft.load(second), str(first)])
    assert {name: x.a.shape for name, x in stacks.items()} == {UP: (3, 8, 3), "head": (3, 8, 2)}
    x, w, ids = normal(0, (4, 8)), normal(1, (8, 6)), np.int32([1, 0, -1, 2])
    for name, stack in stacks.items():
        owns = [[*adapters, adapters[0], {}][i].get(name) for i in ids]
        merged = [w + own.scale * np.float32(own.a) @ own.b if own else w for own in owns]
        assert_close(jax.jit(lambda s: s(x, w, ids))(stack), np.einsum("mk,mkn->mn", x, merged))


def test_lists_of_layers_get_an_axis_for_a_scan(saved):
    deep = "model.layers.2.mlp.up_proj"
    folders = saved({UP: lora(3, 0.5), "vision.1.q": lora(1)}, {deep: lora(2), QUERY: lora(1)})
    stacks = peft.stack(folders, layers={"model.layers": 4}, dtype="bfloat16")
    assert list(stacks) == ["model.layers.*.mlp.up_proj", "vision.1.q", "model.layers.*.attn.q"]
    up = stacks["model.layers.*.mlp.up_proj"]
    assert (up.a.shape, up.b.shape, up.b.dtype) == ((4, 2, 8, 3), (4, 2, 3, 6), "bfloat16")
    np.testing.assert_array_equal(up.scale, [[0, 0], [0.5, 0], [0, 1], [0, 0]])
    np.testing.assert_array_equal(
        up.b[2, 1], np.pad(lora(2).b, [(0, 1), (0, 0)]).astype("bfloat16")
    )
    assert np.asarray(up.a).any((2, 3)).sum() == 2


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (lora(2, inputs=4), {}, r"1 has a .*up_proj of \(4, 6\), but an earlier .* is \(8, 6\)"),
        (peft.DoRA(lora(2).a, lora(2).b, normal(0, 6)), {}, "1 has a DoRA for model.layers.1"),
        (lora(2), {"layers": {"model.layers": 1}}, "but model.layers has 1 layers"),
        (lora(2), {"dtype": "int8"}, "must be a float dtype"),
    ],
)
def test_what_cannot_be_stacked_is_named(saved, second, options, message):
    with pytest.raises(ValueError, match=message):
        peft.stack(saved({UP: lora(2)}, {UP: second}), **options)


def test_one_folder_is_no_list(saved):
    with pytest.raises(TypeError, match="must be a list"):
        peft.stack(str(saved({UP: lora(2)})[0]))
