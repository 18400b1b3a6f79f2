"""The recipes of docs/mods.md against `transformers` and FlexAttention, for `make test-llama`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accuracy import assert_close, attention_inputs, normal
from catalog import with_gradients
from jax_fused import dot_product_attention
from mod_recipes import closing_over, recipes

pytestmark = [
    pytest.mark.checkpoint,
    pytest.mark.usefixtures("in_full_precision"),
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
]

B, T, N = 2, 150, 2
HEIGHT, WIDTH, SIDE = 15, 10, 5
PREFIXES = np.int32([70, 3])
IS_IMAGE = np.int32([[0] * 20 + [1] * 70 + [0] * 10 + [1] * 50, [1] * 129 + [0] * 21])


def prefix_lm(torch):
    lengths = torch.tensor(PREFIXES)
    return recipes.prefix_lm(jnp.asarray(PREFIXES)), lambda b, h, q, k: (q >= k) | (lengths[b] > k)


def gemma_3(torch):
    from transformers import masking_utils as masks
    from transformers.models.gemma3.modeling_gemma3 import get_block_sequence_ids_for_mask

    ids = get_block_sequence_ids_for_mask(torch.tensor(IS_IMAGE))
    theirs = masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(ids))
    return recipes.image_blocks(jnp.asarray(ids.numpy())), theirs


def llama_4(torch):
    from transformers.masking_utils import chunked_causal_mask_function

    return recipes.chunks(48), chunked_causal_mask_function(48, torch.zeros(B, dtype=torch.long))


def neighbourhood(torch):
    """Each pixel's square is drawn, with no arithmetic on pairs."""
    sees = torch.zeros(HEIGHT, WIDTH, HEIGHT, WIDTH, dtype=torch.bool)
    for y, x in itertools.product(range(HEIGHT), range(WIDTH)):
        top, left = (min(max(i - SIDE // 2, 0), n - SIDE) for i, n in ((y, HEIGHT), (x, WIDTH)))
        sees[y, x, top : top + SIDE, left : left + SIDE] = True
    return recipes.neighbourhood(HEIGHT, WIDTH, SIDE), lambda b, h, q, k: sees.view(T, T)[q, k]


def in_torch(arrays, mask_or_bias):
    """The output, and the gradients of `with_gradients`."""
    import torch

    leaves = {name: torch.tensor(x, requires_grad=True) for name, x in arrays.items()}
    by_head = (leaves[name].transpose(1, 2) for name in ("query", "key", "value"))
    out = torch.nn.functional.scaled_dot_product_attention(*by_head, mask_or_bias(leaves))
    (out.square().sum() / 2).backward()
    return out.detach().transpose(1, 2).numpy(), {k: x.grad.numpy() for k, x in leaves.items()}


@pytest.mark.parametrize("pair", [prefix_lm, gemma_3, llama_4, neighbourhood])
def test_a_mask(kernel, pair):
    import torch
    from torch.nn.attention import flex_attention as flex

    (ours, theirs), arrays = pair(torch), attention_inputs(B, T, T, N, N, 16)
    attend = functools.partial(dot_product_attention, mask_mod=ours, implementation=kernel)
    actual = jax.jit(with_gradients(attend))(arrays)

    blocks = flex.create_block_mask(theirs, B, N, T, T, "cpu")
    by_head = (torch.tensor(x).transpose(1, 2) for x in arrays.values())
    assert_close(actual[0], flex.flex_attention(*by_head, block_mask=blocks).numpy().swapaxes(1, 2))
    # FlexAttention has no backward pass on a CPU.
    assert_close(actual, in_torch(arrays, lambda _: flex.create_mask(theirs, B, N, T, T, "cpu")))


@pytest.mark.parametrize(("buckets", "max_distance"), [(32, 128), (16, 64)])
def test_t5s_buckets(kernel, buckets, max_distance):
    from transformers.models.t5.modeling_t5 import T5Attention, T5Config

    sizes = {"relative_attention_num_buckets": buckets}
    config = T5Config(num_heads=N, relative_attention_max_distance=max_distance, **sizes)
    layer = T5Attention(config, has_relative_attention_bias=True)

    def bias(leaves):
        del layer.relative_attention_bias.weight
        layer.relative_attention_bias.weight = leaves["table"]
        return layer.compute_bias(T, T)

    arrays = attention_inputs(B, T, T, N, N, 16) | {"table": normal(4, (buckets, N))}
    attend = closing_over(
        functools.partial(dot_product_attention, implementation=kernel),
        score_mod=lambda table: recipes.t5_bias(table, max_distance),
    )
    assert_close(jax.jit(with_gradients(attend))(arrays), in_torch(arrays, bias))
