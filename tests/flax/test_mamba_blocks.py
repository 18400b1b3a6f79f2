"""The NNX blocks against those of `transformers`. `make test-llama` runs these."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from accuracy import assert_close, document_ids, normal
from jax_fused.flax import Mamba, Mamba2

pytestmark = [pytest.mark.checkpoint, pytest.mark.usefixtures("in_full_precision")]

WIDTH, DT_LIMIT = 12, (0.02, 0.3)
_SHARED = {"in_proj.kernel": "in_proj.weight", "out_proj.kernel": "out_proj.weight"}
_SHARED |= {"A_log": "A_log", "D": "D", "conv_kernel": "conv1d.weight", "conv_bias": "conv1d.bias"}


def their_mamba():
    from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

    config = MambaConfig(hidden_size=WIDTH, state_size=5, time_step_rank=3)
    names = {f"{x}.kernel": f"{x}.weight" for x in ("x_proj", "dt_proj")}
    names["dt_bias"] = "dt_proj.bias"
    return MambaMixer(config, 0), _SHARED | names, functools.partial(Mamba, dt_rank=3)


def their_mamba2():
    from transformers.models.mamba2 import modeling_mamba2 as theirs

    groups = 2 if hasattr(theirs, "Mamba2RMSNormGated") else 1  # Their older norm ignores groups.
    sizes = {"num_heads": 4, "head_dim": 6, "n_groups": groups, "chunk_size": 16}
    config = theirs.Mamba2Config(hidden_size=WIDTH, state_size=5, time_step_limit=DT_LIMIT, **sizes)
    names = {"dt_bias": "dt_bias", "norm_scale": "norm.weight"}
    block = functools.partial(Mamba2, head_size=6, groups=groups, dt_limit=DT_LIMIT)
    return theirs.Mamba2Mixer(config, 0), _SHARED | names, block


def in_our_layout(name, tensor):
    array = tensor.detach().numpy()
    return array.reshape(len(array), -1).T if name.endswith("kernel") else array


@pytest.mark.each_value
@pytest.mark.parametrize("make", [their_mamba, their_mamba2])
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
    ours = block(WIDTH, state_size=5, implementation=implementation, rngs=nnx.Rngs(0))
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
