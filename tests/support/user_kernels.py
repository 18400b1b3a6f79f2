"""Kernels as users write them, with pointers and scalars."""

from typing import NamedTuple

import jax
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_fused.extend import triton_call


@triton.jit
def axpy(x, y, n, a, out, BLOCK: tl.constexpr = 16):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, a * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def call_axpy(x, y, a=2.0, kernel=axpy, **options):
    def grid(named):
        return triton.cdiv(named["n"], named["BLOCK"])

    return triton_call(x, y, x.size, a, kernel=kernel, out_shape=x, grid=grid, **options)


@triton.jit
def coordinates(first, out):
    """Each program's ids and the grid's sizes, after one number that it reads."""
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    out += ((x * tl.num_programs(1) + y) * tl.num_programs(2) + z) * 7
    tl.store(out, tl.load(first))
    for axis in tl.static_range(3):
        tl.store(out + 1 + axis, tl.program_id(axis))
        tl.store(out + 4 + axis, tl.num_programs(axis))


@triton.jit
def store_scalar(value, out):
    tl.store(out, value)


@triton.jit
def add_to(n, total, x):
    i = tl.arange(0, 8)
    tl.atomic_add(total + i, tl.load(x + tl.program_id(0) * n + i, i < n), i < n)


class Scaled(NamedTuple):
    array: object
    factor: object


@triton.jit
def combine(pair, others, out, activation: tl.constexpr, dtype: tl.constexpr):
    i = tl.arange(0, 8)
    total = tl.load(pair.array + i) * pair.factor + tl.load(others[0] + i) * others[1]
    if others[2] is not None:
        total += tl.load(others[2] + i)
    tl.store(out + i, activation(total).to(dtype))


@triton.jit
def squared(x):
    return x * x


@triton.jit
def matmul_by_descriptors(a, b, rows, out):
    """Triton makes each descriptor in device scratch."""
    left = tl.make_tensor_descriptor(a, [rows, 64], [64, 1], [64, 64])
    right = tl.make_tensor_descriptor(b, [64, 64], [64, 1], [64, 64])
    result = tl.make_tensor_descriptor(out, [rows, 64], [64, 1], [64, 64])
    row = tl.program_id(0) * 64
    result.store([row, 0], tl.dot(left.load([row, 0]), right.load([0, 0])))


def call_matmul(a, b, **options):
    out, grid = jax.ShapeDtypeStruct(a.shape, "float32"), triton.cdiv(len(a), 64)
    return triton_call(
        a, b, len(a), kernel=matmul_by_descriptors, out_shape=out, grid=grid, **options
    )


@gluon.jit
def gluon_axpy(x, y, n, a, out, BLOCK: gl.constexpr = 128, WARP: gl.constexpr = 32):
    i = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, gl.BlockedLayout([1], [WARP], [4], [0]))
    gl.store(out + i, a * gl.load(x + i, i < n) + gl.load(y + i, i < n), i < n)
