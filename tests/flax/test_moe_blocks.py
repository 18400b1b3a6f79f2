"""`MoE` against the blocks of `transformers`, and the real `peft`. `make test-llama` runs these."""

import copy
import dataclasses
import warnings

import jax
import numpy as np
import pytest
from flax import nnx

import jax_fused
from accuracy import assert_close, normal
from jax_fused.flax import MoE, add_adapters
from real_peft import loaded_by_peft

pytestmark = [pytest.mark.checkpoint, pytest.mark.usefixtures("in_full_precision")]

BLOCK, WIDTH, EXPERTS, CHOICES = "model.layers.0.mlp", 16, 5, 2
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 1, "vocab_size": 32, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": CHOICES}
BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@dataclasses.dataclass(frozen=True)
class Family:
    """In each, one projection is square, so that no shape can hide a wrong layout."""

    name: str
    config: dict
    hidden: int
    router: str
    options: dict

    def base(self):
        import torch
        import transformers

        torch.manual_seed(0)
        config = getattr(transformers, f"{self.name}Config")(**SIZES, **self.config)
        model = getattr(transformers, f"{self.name}ForCausalLM")(config).eval()
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.9)  # So that gpt-oss reaches its limits.
        return model

    def arrays(self, block, of):
        """By our paths, and in our layouts."""
        found = {name: of(x).detach().numpy() for name, x in block.named_parameters()}
        arrays = {("router", "kernel"): found.pop(f"{self.router}.weight").T}
        for name, array in found.items():
            module, parameter = name.split(".")
            if self is not GPT_OSS:
                array = array.mT
            if "gate_up" in name and self is GPT_OSS:
                array = np.stack([array[..., ::2], array[..., 1::2]], -2)
            elif "gate_up" in name:
                array = np.stack(np.split(array, 2, -1), -2)
            leaf = "bias" if name.endswith("bias") else "kernel"
            path = (module, parameter.removesuffix("_bias")) if module == "experts" else ("router",)
            arrays[*path, leaf] = array
        return arrays

    def ours(self, base, implementation):
        options = self.options | {"implementation": implementation, "rngs": nnx.Rngs(0)}
        block = MoE(WIDTH, self.hidden, EXPERTS, CHOICES, **options)
        arrays = self.arrays(base.get_submodule(BLOCK), lambda x: x)
        assert arrays.keys() == dict(nnx.to_flat_state(nnx.state(block))).keys()
        nnx.update(block, nnx.from_flat_state(arrays))
        return block

    def own_name(self, name):
        return name.removeprefix(f"{BLOCK}.").replace(f"{self.router}.weight", "router")


_QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH // 2}
QWEN = Family("Qwen3Moe", _QWEN | {"norm_topk_prob": True}, WIDTH // 2, "gate", {})
UNNORMALISED = dataclasses.replace(QWEN, config=_QWEN, options={"normalize": False})
_GPT_OSS = {"num_local_experts": EXPERTS, "intermediate_size": WIDTH}
GPT_OSS = Family("GptOss", _GPT_OSS, WIDTH, "router", {"activation": "gpt_oss", "use_bias": True})


def assert_same_block(theirs, ours, wrt=nnx.Param):
    """Returns our gradients, having filled in theirs."""
    import torch

    x, d_y = normal(0, (2, 9, WIDTH)), normal(1, (2, 9, WIDTH))
    their_x = torch.tensor(x, requires_grad=True)
    their_y = theirs(their_x)
    their_y = their_y[0] if isinstance(their_y, tuple) else their_y
    their_y.backward(torch.tensor(d_y))
    graph, trained, others = nnx.split(ours, wrt, ...)
    y, pull_back = jax.vjp(jax.jit(lambda own, x: nnx.merge(graph, own, others)(x)), trained, x)
    gradients, d_x = pull_back(d_y)
    assert_close((y, d_x), (their_y.detach().numpy(), their_x.grad.numpy()), 2e-5)
    assert all(np.abs(gradient).max() > 0 for gradient in jax.tree.leaves(gradients))
    return gradients


@pytest.mark.parametrize("family", [QWEN, UNNORMALISED, GPT_OSS], ids=["qwen", "sums", "gpt-oss"])
def test_outputs_and_gradients(implementation, family):
    base = family.base()
    theirs = base.get_submodule(BLOCK)
    gradients = assert_same_block(theirs, family.ours(base, implementation))
    actual = {path: x[...] for path, x in nnx.to_flat_state(gradients)}
    assert_close(actual, family.arrays(theirs, lambda x: x.grad), 2e-5)


ADAPTERS = {
    "qwen": (QWEN, {"target_parameters": BOTH, "rank_pattern": {"down_proj": 2}}),
    "qwen-all-linear": (QWEN, {"target_modules": "all-linear"}),
    "qwen-by-modules": (QWEN, {"target_modules": ["q_proj", "gate_proj", "up_proj"]}),
    "gpt-oss": (GPT_OSS, {"target_parameters": BOTH, "use_rslora": True}),
    "gpt-oss-down": (GPT_OSS, {"target_parameters": BOTH[1:], "target_modules": "all-linear"}),
}


@pytest.mark.each_value
@pytest.mark.parametrize(("family", "options"), ADAPTERS.values(), ids=ADAPTERS)
def test_adapters_go_both_ways(tmp_path, implementation, family, options):
    import peft
    import torch

    def in_the_block(layers):
        return {family.own_name(k): x for k, x in layers.items() if k.startswith(BLOCK)}

    base = family.base()
    config = peft.LoraConfig(r=3, lora_alpha=2, **options)
    theirs = peft.get_peft_model(copy.deepcopy(base), config).eval()
    trained = [parameter for parameter in theirs.parameters() if parameter.requires_grad]
    for parameter in trained:
        torch.nn.init.normal_(parameter, std=0.4)
    theirs.save_pretrained(tmp_path / "theirs")

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*jax_fused does not know")
        adapter = jax_fused.peft.load(tmp_path / "theirs")
    ours = family.ours(base, implementation)
    added = add_adapters(ours, layers=in_the_block(adapter.layers))
    block = theirs.base_model.model.get_submodule(BLOCK)
    nnx.update(ours, assert_same_block(block, ours, nnx.LoRAParam))
    with torch.no_grad():  # Both sides' gradients are now adapters.
        for parameter in (x for x in trained if x.grad is not None):
            parameter.copy_(parameter.grad)
    theirs.save_pretrained(tmp_path / "gradients")
    expected = in_the_block(jax_fused.peft.load(tmp_path / "gradients").layers)
    assert_close({name: x.adapter for name, x in added.items()}, expected, 2e-5)

    changed = {
        name: dataclasses.replace(jax.tree.map(jax.numpy.sin, layer), scale=0.3 * (1 + i % 3))
        for i, (name, layer) in enumerate(adapter.layers.items())
    }
    ours = family.ours(base, "xla")
    add_adapters(ours, layers=in_the_block(changed))
    for config in (adapter.config, None):
        jax_fused.peft.save(tmp_path / "ours", changed, config=config)
        theirs = loaded_by_peft(copy.deepcopy(base), tmp_path / "ours")
        assert_same_block(theirs.base_model.model.get_submodule(BLOCK), ours)
