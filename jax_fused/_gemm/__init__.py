"""The GEMM that the matmul ops share: `epilogue(x @ w + hidden @ b)`. Knows no particular op.

An op extends it at two points: the format in which w is stored, and the epilogue.

    rule, arguments, options    the shared operands, their checks, and the static options
    formats, quantized          how w is stored, and the matrix that it stands for
    quantizer, widening         how users quantise it, and how an op writes it out again
    epilogues                   what happens to the accumulator before it is stored
    reference, gradients        the plain-JAX product, and the parts of a backward pass
    choice                      a kernel or XLA
    problem, configs, launch    the kernels' constants, their configs, and their launches
    routing                     sorts tokens into tiles that share a weight
"""
