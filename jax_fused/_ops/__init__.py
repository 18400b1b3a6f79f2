"""One folder for each op. Ops never import each other, and each has the same files:

api.py         the public functions, which check their arguments
op.py          the rule and the definition, from which `_op` derives every transformation
reference.py   the op in plain JAX, which is also its XLA path
configs.py     each `Kernel`, with the heuristic that picks its `Config`
launch.py      the launches for one shard
kernels/       device code
"""
