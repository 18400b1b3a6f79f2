"""The kernels of sharded time on one device, so that a single GPU can check them.

A named vmap stands in for the mesh, and so every block is launched, hidden or not.
"""

import functools

import jax
import numpy as np
import pytest

import oracles
from accuracy import assert_accurate, attention_inputs, document_ids
from covers import large
from hard_inputs import with_means
from jax_fused import dot_product_attention
from jax_fused._op import batching
from jax_fused._op.time_shards import TimeShards
from recurrences import for_each_recurrence

pytestmark = pytest.mark.usefixtures("mapped_shards")

COUNT = 3
TIMED = ("segment_ids", *oracles.PER_STEP)


class MappedShards(TimeShards):
    manual = ()

    def sent(self, tree, pairs):
        sources = np.full(self.count, self.count)
        for source, destination in pairs:
            sources[destination] = source
        source = jax.numpy.asarray(sources)[self.index]
        return jax.tree.map(
            lambda x: jax.lax.all_gather(x, "time").at[source].get(mode="fill", fill_value=0), tree
        )

    def summed(self, array):
        return jax.lax.psum(array, "time")


@pytest.fixture
def count():
    return COUNT


@pytest.fixture
def mapped_shards(monkeypatch, count):
    def mapped(function, shared):
        def over_shards(arrays):
            axes = {name: None if name in shared else 0 for name in arrays}
            results = jax.vmap(function, (axes,), axis_name="time")(arrays)
            return {name: x.sum(0) if name in shared else x for name, x in results.items()}

        return over_shards

    monkeypatch.setattr(batching, "mapped", mapped)
    monkeypatch.setattr(batching, "can_fold", lambda *_: False)
    for module in (
        "_op.explicit",
        "_ops.scan.selective.api",
        "_ops.scan.ssd.api",
        "_ops.scan.conv.api",
        "_ops.scan.delta.api",
    ):
        shards = MappedShards(("time",), count, True)
        monkeypatch.setattr(f"jax_fused.{module}.time_shards", lambda *_, x=shards: x)


def in_shards(function, timed_outputs, count=COUNT):
    def whole(**arguments):
        timed = {name: x for name, x in arguments.items() if name in TIMED}
        parts = {k: x.reshape(len(x), count, -1, *x.shape[2:]) for k, x in timed.items()}
        results = jax.vmap(lambda x: function(**arguments | x), 1, 1, axis_name="time")(parts)
        pairs = zip(results, timed_outputs, strict=True)
        return tuple(jax.lax.collapse(x, 1, 3) if is_timed else x[:, 0] for x, is_timed in pairs)

    return whole


def shard_length(kernel):
    """Ragged, and on a GPU of several tiles and spans."""
    return 19 if kernel == "interpret" else 1001


def test_the_ring(kernel):
    length = shard_length(kernel)
    arrays = attention_inputs(1, COUNT * length, COUNT * length, 2, 1, 64, "float16")
    ids = document_ids(7, 2 * length, -3, length - 10)
    ring = in_shards(functools.partial(dot_product_attention, implementation=kernel), (True, True))
    options = {"is_causal": True, "segment_ids": ids, "return_residual": True}
    assert_accurate(ring, oracles.attention, arrays, **options)


@pytest.mark.parametrize(("count", "keys"), [(8, 2**16), large(8, 2**20), (2, 2**19)])
def test_skewed_data_in_a_long_ring(gpu_kernel, count, keys):
    arrays = with_means(attention_inputs(1, 17 * count, keys, 1, 1, 32, "bfloat16"))
    attend = functools.partial(dot_product_attention, implementation=gpu_kernel)
    ring = in_shards(attend, (True, True), count)
    assert_accurate(ring, oracles.attention, arrays, return_residual=True)


@for_each_recurrence
@pytest.mark.usefixtures("in_full_precision")
def test_a_recurrence(op, kernel):
    length = shard_length(kernel)
    ids = document_ids(length - 2, length + 4, -3, length - 5)
    oracle = functools.partial(op.definition, **op.options, return_final_state=True)
    function = in_shards(op.using(kernel), (True, False))
    assert_accurate(function, oracle, op.inputs(1, COUNT * length), segment_ids=ids)
