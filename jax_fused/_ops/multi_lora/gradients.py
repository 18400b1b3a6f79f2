"""The gradients of the matmul with a LoRA for each token. op.py has the shapes.

That of x is the same matmul, transposed. Each adapter's own are sums over its tokens.
"""

import dataclasses

from jax.sharding import NamedSharding

from jax_fused._gemm.gradients import collected, refuse_frozen, step
from jax_fused._gemm.rule import BASE
from jax_fused._op.apply import apply
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Result
from jax_fused._ops.multi_lora import launch, reference

_TRANSPOSED = Definition("fused_multi_lora_matmul_backward", reference.backward, launch.backward)
_BY_ADAPTER = Definition(
    "fused_multi_lora_adapters_backward", reference.adapter_gradients, launch.adapter_gradients
)
_ROUTING = ("adapter_ids", "adapter_scales")


def gradients(op: Op, arrays: Arrays, shardings: dict[str, NamedSharding]) -> Arrays:
    refuse_frozen(arrays, shardings)
    dtype, rows = arrays["x"].dtype, op.element_rule.operands[0].factors[:-1]
    d_total = Result("d_total", rows + "n", dtype)
    d_projection = Result("d_projection", rows + "r", wide_dtype(dtype), summed="n")
    d_x = Result("d_x", rows + "k", dtype, summed="n")
    arrays = arrays | {"d_total": arrays["d_y"]}
    transposed = step(op, _TRANSPOSED, [d_total], (*BASE, "a", "b", *_ROUTING), d_x, d_projection)
    arrays |= apply(transposed, arrays)

    of_adapters = [
        # Both projections are whole by now, so shards of k or n give no partial sums.
        dataclasses.replace(x, summed=rows)
        for x in op.element_rule.results
        if x.name in ("d_a", "d_b", "d_adapter_scales")
    ]
    if of_adapters:
        given = ("x", "hidden", "a", "b", *_ROUTING)
        arrays |= apply(step(op, _BY_ADAPTER, [d_total, d_projection], given, *of_adapters), arrays)
    return collected(op, transposed, arrays, shardings)
