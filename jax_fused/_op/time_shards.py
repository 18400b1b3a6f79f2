"""A time axis that devices share, and the exchanges between its shards."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

AxisName = str | tuple[str, ...]
Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class TimeShards:
    """The default is one shard, for which nothing is exchanged."""

    axes: tuple[str, ...] = ()
    count: int = 1
    is_manual: bool = False  # The axes are those of the caller's shard_map, and not Explicit.

    @property
    def manual(self) -> tuple[str, ...]:
        return self.axes if self.is_manual else ()

    @property
    def explicit(self) -> tuple[str, ...]:
        return self.axes if self.count > 1 and not self.is_manual else ()

    @property
    def in_sight(self) -> int:
        """How many shards an array holds, as the caller sees it."""
        return 1 if self.is_manual else self.count

    def whole_length(self, length: int) -> int:
        return length * self.count if self.is_manual else length

    @property
    def index(self) -> Any:
        return jax.lax.axis_index(self.axes) if self.count > 1 else 0

    def sent(self, tree: Tree, pairs: Iterable[tuple[int, int]]) -> Tree:
        """From the first shard of each pair to the second. The others receive zeros."""
        # ppermute counts shards in the mesh's order of axes, whatever order it is given.
        mesh = jax.sharding.get_abstract_mesh()
        in_mesh = tuple(name for name in mesh.axis_names if name in self.axes)
        places = np.arange(self.count).reshape([mesh.shape[name] for name in in_mesh])
        place = places.transpose([in_mesh.index(name) for name in self.axes]).ravel().tolist()
        return jax.lax.ppermute(tree, in_mesh, [(place[a], place[b]) for a, b in pairs])

    def rotated(self, tree: Tree, hops: int) -> Tree:
        if hops % self.count == 0:
            return tree
        return self.sent(tree, ((i, (i + hops) % self.count) for i in range(self.count)))

    def preceding(
        self, combine: Callable[[Tree, Tree], Tree], first: Tree, own: Tree, reverse: bool = False
    ) -> Tree:
        """`first`, combined in order with what each shard before this one owns.

        `combine(earlier, later)` must be associative. Each round doubles the distance covered.
        """
        order = range(self.count)[:: -1 if reverse else 1]
        place = self.count - 1 - self.index if reverse else self.index

        def from_behind(tree: Tree, distance: int) -> Tree:
            return self.sent(tree, zip(order, order[distance:], strict=False))

        total = selected(place == 0, first, from_behind(own, 1))
        for distance in (2**power for power in range((self.count - 1).bit_length())):
            total = selected(place >= distance, combine(from_behind(total, distance), total), total)
        return total

    def only_on(self, shard: int, array: jax.Array) -> jax.Array:
        """Zeros on the others, so that the sum over shards is this one's. -1 is the last."""
        return array if self.count == 1 else jnp.where(self.index == shard % self.count, array, 0)

    def summed(self, array: jax.Array) -> jax.Array:
        """For outside an op, whose rule sums over the Explicit axes alone."""
        return jax.lax.psum(array, self.manual)


WHOLE = TimeShards()


def selected(condition: jax.Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
