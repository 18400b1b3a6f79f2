"""Continuous batching: requests join and leave a running batch, and their pages are reused."""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Sequence

import jax
import numpy as np

import paged_llama
from llama import Llama
from paged_llama import PAGE_SIZE, Batch


@dataclasses.dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    adapter_id: int  # -1 for the base model.
    most_tokens: int  # New ones.
    arrival: int = 0  # The step from which the server knows of it.

    @property
    def pages(self) -> int:
        return math.ceil((len(self.prompt) + self.most_tokens - 1) / PAGE_SIZE)


@dataclasses.dataclass
class _Running:
    number: int
    request: Request
    pages: list[int]
    tokens: list[int]
    cached: int = 0  # Of those tokens.


class Server:
    """Compiles one program, for steps of so many `rows` of tokens from so many `slots`."""

    def __init__(
        self,
        model: Llama,
        weights: dict,
        stacks: dict,
        *,
        slots: int,
        rows: int,
        pages: int,
        max_pages: int,
    ) -> None:
        self.slots, self.rows, self.pages, self.max_pages = slots, rows, pages, max_pages
        self.pools = paged_llama.empty_pools(model, weights, pages)
        step = jax.jit(functools.partial(paged_llama.step, model), donate_argnums=2)
        compiled = step.lower(weights, stacks, self.pools, self._batch([])).compile()
        self.step = functools.partial(compiled, weights, stacks)
        _, self.pools = jax.block_until_ready(self.step(self.pools, self._batch([])))

    def serve(self, requests: Iterable[Request], ends: Collection[int] = ()) -> list[list[int]]:
        """Each one's new tokens, up to and with the first that `ends` a text."""
        waiting = collections.deque(sorted(enumerate(requests), key=lambda x: x[1].arrival))
        if any(request.pages > min(self.pages, self.max_pages) for _, request in waiting):
            raise ValueError("a request needs more pages than one sequence may have.")
        free, running, results, now = list(range(self.pages)), list[_Running](), {}, 0
        while waiting or running:
            # A request gets all its pages at once, so that none is ever preempted.
            while waiting and len(running) < self.slots:
                number, request = waiting[0]
                if request.arrival > now or request.pages > len(free):
                    break
                pages = [free.pop() for _ in range(request.pages)]
                running.append(_Running(number, request, pages, list(request.prompt)))
                waiting.popleft()
            if running:
                self._advance(running)
            for own in list(running):
                new = own.tokens[len(own.request.prompt) :]
                if new and (len(new) == own.request.most_tokens or new[-1] in ends):
                    results[own.number] = new
                    free += own.pages
                    running.remove(own)
            now += 1
        return [results[number] for number in sorted(results)]

    def _advance(self, running: list[_Running]) -> None:
        batch = self._batch(running)
        following, self.pools = self.step(self.pools, batch)
        for own, length, token in zip(running, batch.lengths, np.asarray(following), strict=False):
            own.cached = int(length)
            if own.cached == len(own.tokens):
                own.tokens.append(int(token))

    def _batch(self, running: list[_Running]) -> Batch:
        """Older requests come first, so decodes do. A long prompt takes several steps."""
        by_row, by_slot = np.zeros((3, self.rows), np.int32), np.zeros((2, self.slots), np.int32)
        table, start = np.full((self.slots, self.max_pages), -1, np.int32), 0
        batch = Batch(*by_row, table, *by_slot)
        for slot, own in enumerate(running):
            new = own.tokens[own.cached :][: self.rows - start]
            rows, length = slice(start, start + len(new)), own.cached + len(new)
            batch.tokens[rows], batch.positions[rows] = new, range(own.cached, length)
            batch.adapter_ids[rows] = own.request.adapter_id
            table[slot, : len(own.pages)] = own.pages
            batch.lengths[slot], batch.query_lengths[slot], start = length, len(new), rows.stop
        return batch
