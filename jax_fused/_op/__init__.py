"""One generic op: a per-shard function and a rule give it types, vmap, derivatives and sharding.

Knows no Triton and no particular op.

    rule               names each dimension, and says which may be split and which are summed
    op                 a definition with its rule and options
    apply              runs an op: what an op family calls
    primitive          registers the JAX primitive, with its types and its vmap rule
    batching           folds a vmap into the batch, or widens the grid
    derivative         a forward op that saves residuals, and a backward op derived from the rule
    dispatch           picks a kernel or XLA
    lowering           lowers that choice, and runs a kernel on each shard
    explicit, auto     the two ways in which a mesh says what the shards are
    proposed           reads the shardings that XLA proposes under Auto axes
    time_shards        a time axis that devices share, and the exchanges between them
    dropout            a mask that every pass, tile and shard computes alike
    checks, dtypes, gather, groups    what the ops need to check and prepare their arguments
"""
