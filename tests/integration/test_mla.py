"""The docs' recipes for serving. `make test-llama` checks MLA's against `transformers`."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused
from accuracy import assert_close, normal
from programs import ROOT


@pytest.fixture
def recipes():
    page = (ROOT / "docs/serving.md").read_text("utf-8").partition("## Pages")[2]
    blocks = re.findall(
        r"^```python\n(.*?)^```", page.partition("\n## ")[0], re.DOTALL | re.MULTILINE
    )
    exec("".join(blocks), found := {})
    return found


def test_the_step_and_the_trees_mask_run(recipes):
    assert_close(recipes["out"][:20], np.ones((20, 8, 64)))
    assert not recipes["out"][21:].any()
    mask_mod = recipes["tree_mask"](
        jnp.array([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]]) > 0, jnp.array([2])
    )
    assert [bool(mask_mod(0, 0, 4, k)) for k in range(5)] == [True, True, True, False, True]


@pytest.mark.checkpoint
def test_a_prefill_and_decodes_equal_deepseeks_block(
    recipes, implementation, in_full_precision, monkeypatch
):
    import torch
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    torch.manual_seed(0)
    heads, length = 4, 21
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, "q_lora_rank": 24}
    config = DeepseekV3Config(hidden_size=32, **sizes, attn_implementation="eager")
    assert (config.kv_lora_rank, config.qk_rope_head_dim) == (512, 64)
    block = deepseek.DeepseekV3Attention(config, 0).requires_grad_(False)
    block.q_b_proj.weight *= 20  # Or attention would be nearly even.
    x = torch.tensor(normal(0, (1, length, 32)))
    angles = deepseek.DeepseekV3RotaryEmbedding(config)(x, torch.arange(length)[None])
    expected = block(x, angles, torch.full((length, length), -torch.inf).triu(1))[0][0]

    query = block.q_b_proj(block.q_a_layernorm(block.q_a_proj(x))).view(1, length, heads, 192)
    latent, k_rotary = block.kv_a_proj_with_mqa(x).split([512, 64], -1)
    rotated = deepseek.apply_rotary_pos_emb_interleave(
        query[..., 128:].transpose(1, 2), k_rotary[:, None], *angles
    )
    tokens = query[0, ..., :128], rotated[0][0].transpose(0, 1)
    tokens += block.kv_a_layernorm(latent)[0], rotated[1][0, 0]
    halves = np.split(block.kv_b_proj.weight.numpy().reshape(heads, 256, 512), 2, 1)
    attend = jax_fused.ragged_paged_attention
    monkeypatch.setattr(
        jax_fused, attend.__name__, lambda *x, **y: attend(*x, **y, implementation=implementation)
    )
    pool, outs = jnp.full((3, 16, 1, 576), jnp.nan), []
    for start, stop in [(0, 19), (19, 20), (20, 21)]:
        new, where = (x[start:stop].numpy() for x in tokens), ([[2, 0]], [stop], [stop - start])
        out, pool = recipes["absorbed"](*new, *halves, pool, *where, scale=block.scaling)
        outs.append(out.reshape(stop - start, -1) @ block.o_proj.weight.numpy().T)
    assert_close(np.concatenate(outs), expected.numpy(), 2e-5)
