"""The NNX blocks against those of `transformers`. `make test-llama` runs these."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from accuracy import assert_close, document_ids, normal
from jax_fused.flax import GatedDeltaNet, KimiDeltaAttention, Mamba, Mamba2

pytestmark = [pytest.mark.checkpoint, pytest.mark.usefixtures("in_full_precision")]

WIDTH, DT_LIMIT = 12, (0.02, 0.3)
_SHARED = {"in_proj.kernel": "in_proj.weight", "out_proj.kernel": "out_proj.weight"}
_SHARED |= {"A_log": "A_log", "D": "D", "conv_kernel": "conv1d.weight", "conv_bias": "conv1d.bias"}


def their_mamba():
    from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

    config = MambaConfig(hidden_size=WIDTH, state_size=5, time_step_rank=3)
    names = {f"{x}.kernel": f"{x}.weight" for x in ("x_proj", "dt_proj")}
    names["dt_bias"] = "dt_proj.bias"
    return MambaMixer(config, 0), _SHARED | names, functools.partial(Mamba, state_size=5, dt_rank=3)


def their_jamba():
    from transformers.models.jamba.modeling_jamba import JambaConfig, JambaMambaMixer

    sizes = {"hidden_size": WIDTH, "mamba_d_state": 5, "mamba_dt_rank": 3, "num_attention_heads": 1}
    config = JambaConfig(**sizes, num_key_value_heads=1, use_mamba_kernels=False, rms_norm_eps=0.1)
    _, names, block = their_mamba()
    names |= {f"{x}_norm_scale": f"{x.lower()}_layernorm.weight" for x in ("dt", "B", "C")}
    return JambaMambaMixer(config, 0), names, functools.partial(block, inner_norm_epsilon=0.1)


def their_mamba2():
    from transformers.models.mamba2 import modeling_mamba2 as theirs

    groups = 2 if hasattr(theirs, "Mamba2RMSNormGated") else 1  # Their older norm ignores groups.
    sizes = {"num_heads": 4, "head_dim": 6, "n_groups": groups, "chunk_size": 16}
    config = theirs.Mamba2Config(hidden_size=WIDTH, state_size=5, time_step_limit=DT_LIMIT, **sizes)
    names = {"dt_bias": "dt_bias", "norm_scale": "norm.weight"}
    block = functools.partial(
        Mamba2, state_size=5, heads=4, head_size=6, groups=groups, dt_limit=DT_LIMIT
    )
    return theirs.Mamba2Mixer(config, 0), _SHARED | names, block


def _their_qwen(config, layer, projections, **options):
    heads = {"linear_num_value_heads": 6, "linear_num_key_heads": 2}
    config = config(hidden_size=WIDTH, **heads, linear_key_head_dim=4, linear_value_head_dim=5)
    names = {f"{x}.kernel": f"{x}.weight" for x in [*projections.split(), "out_proj"]}
    names |= {"A_log": "A_log", "dt_bias": "dt_bias", "conv_kernel": "conv1d.weight"}
    block = functools.partial(
        GatedDeltaNet, heads=6, key_heads=2, key_size=4, value_size=5, **options
    )
    return layer(config, 0), names | {"norm_scale": "norm.weight"}, block


def their_qwen3_next():
    from transformers.models.qwen3_next import modeling_qwen3_next as theirs

    classes = theirs.Qwen3NextConfig, theirs.Qwen3NextGatedDeltaNet
    return _their_qwen(*classes, "in_proj_qkvz in_proj_ba", interleaved=True)


def their_qwen3_5():
    from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

    classes = theirs.Qwen3_5TextConfig, theirs.Qwen3_5GatedDeltaNet
    return _their_qwen(*classes, "in_proj_qkv in_proj_z in_proj_b in_proj_a")


def their_kda():
    from transformers.models.kimi_linear import modeling_kimi_linear as theirs

    sizes = {"hidden_size": WIDTH, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = theirs.KimiLinearConfig(**sizes, linear_num_heads=3, linear_head_dim=5)
    layers = ["q_proj", "k_proj", "v_proj", "b_proj", "g_a_proj", "g_b_proj", "o_proj"]
    names = {f"{x}.kernel": f"{x}.weight" for x in layers}
    names |= {f"{x}.kernel": f"forget_gate.{x}.weight" for x in ("f_a_proj", "f_b_proj")}
    names |= {x: f"forget_gate.{x}" for x in ("A_log", "dt_bias")}
    names |= {"conv_kernel": "conv1d.weight", "norm_scale": "o_norm.weight"}
    block = functools.partial(KimiDeltaAttention, heads=3, head_size=5)
    return theirs.KimiLinearDeltaAttention(config, 0), names, block


def in_our_layout(name, tensor):
    array = tensor.detach().numpy()
    return array.reshape(len(array), -1).T if name.endswith("kernel") else array.squeeze()


@pytest.mark.each_value
@pytest.mark.parametrize(
    "make", [their_mamba, their_jamba, their_mamba2, their_qwen3_next, their_qwen3_5, their_kda]
)
@pytest.mark.parametrize("lengths", [(75,), (30, 1, 44)], ids=["whole", "packed"])
def test_outputs_and_gradients(implementation, make, lengths):
    """They take no packed input, so they get each document by itself."""
    import torch

    torch.manual_seed(0)
    theirs, names, block = make()
    tensors = {name: theirs.eval().get_parameter(their_name) for name, their_name in names.items()}
    assert len(tensors) == len(list(theirs.parameters()))
    for name, tensor in tensors.items():
        torch.nn.init.normal_(tensor, -2 if name == "dt_bias" else 0, 0.4)
    x, d_y = normal(0, (2, 75, WIDTH)), normal(1, (2, 75, WIDTH))
    their_x = torch.tensor(x, requires_grad=True)
    their_y = torch.cat([theirs(part) for part in their_x.split(lengths, 1)], 1)
    their_y.backward(torch.tensor(d_y))

    ids = document_ids(*lengths).repeat(2, 0) if len(lengths) > 1 else None
    ours = block(WIDTH, implementation=implementation, rngs=nnx.Rngs(0))
    graph, state = nnx.split(ours)
    assert {".".join(path) for path, _ in nnx.to_flat_state(state)} == set(names)

    def run(parameters, x):
        state = nnx.from_flat_state({tuple(k.split(".")): p for k, p in parameters.items()})
        return nnx.merge(graph, state)(x, segment_ids=ids)

    parameters = {name: in_our_layout(name, tensor) for name, tensor in tensors.items()}
    y, pull_back = jax.vjp(jax.jit(run), parameters, x)
    gradients = {name: in_our_layout(name, tensor.grad) for name, tensor in tensors.items()}
    assert all(np.abs(gradient).max() > 0 for gradient in gradients.values())
    expected = their_y.detach().numpy(), (gradients, their_x.grad.numpy())
    assert_close((y, pull_back(d_y)), expected, 2e-5)
