"""Runs random cases in parallel, and prints a command that repeats each failure."""

import argparse
import concurrent.futures
import multiprocessing
import os
import queue
import secrets
import time
import traceback
import warnings

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share one GPU.
os.environ.setdefault("JAX_FUSED_COMPILE_WORKERS", "0")  # Each core has a case already.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")

import jax
import numpy as np

from fuzz.trial import OPS, Trial

_CASES_BETWEEN_CLEANUPS = 8


def _serve(connection, arguments):
    """Answers each case's number with its description, and then with its faults."""
    warnings.filterwarnings("ignore", "Some donated buffers")
    np.seterr(all="ignore")
    for count, index in enumerate(iter(connection.recv, None), 1):
        trial = Trial.drawn(arguments.seed, index, arguments.implementation, arguments.ops)
        connection.send(str(trial))
        try:
            connection.send(list(trial.faults()))
        except Exception:
            connection.send(RuntimeError(traceback.format_exc(limit=-3)))
        if count % _CASES_BETWEEN_CLEANUPS == 0:
            jax.clear_caches()


class Worker:
    """A process of its own, since a bad kernel can hang or spoil its GPU context for good."""

    def __init__(self, arguments):
        self.arguments, self.process = arguments, None

    def run(self, index):
        """Returns the case's description and its faults."""
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(
                target=_serve, args=(theirs, self.arguments), daemon=True
            )
            self.process.start()
            theirs.close()
        self.connection.send(index)
        description = ""
        try:
            description = self._answer()
            return description, self._answer()
        except (EOFError, RuntimeError, TimeoutError) as error:
            self.stop()
            return description, [str(error) or "its process ended"]

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process = None

    def _answer(self):
        if not self.connection.poll(self.arguments.timeout):
            raise TimeoutError(f"it gave no result in {self.arguments.timeout} s")
        if isinstance(answer := self.connection.recv(), Exception):
            raise answer
        return answer


def _parsed(words):
    parser = argparse.ArgumentParser("make fuzz FUZZ=...", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="else a new one")
    parser.add_argument("--cases", type=int, default=300, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument(
        "--implementation", choices=["triton", "interpret", "xla"], default="triton"
    )
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 16))
    parser.add_argument("--timeout", type=int, default=300, help="seconds for one case")
    parser.add_argument("--verbose", action="store_true", help="print the cases that pass too")
    arguments = parser.parse_args(words)
    if min(arguments.cases, arguments.workers, arguments.timeout) < 1:
        parser.error("--cases, --workers and --timeout must be above 0.")
    return arguments


def main(words=None):
    arguments, idle = _parsed(words), queue.SimpleQueue()
    workers = [Worker(arguments) for _ in range(arguments.workers)]
    for worker in workers:
        idle.put(worker)
    repeat = f"--seed {arguments.seed} --implementation {arguments.implementation}"
    if arguments.ops != list(OPS):
        repeat += f" --ops {' '.join(arguments.ops)}"

    def passes(index):
        worker, start = idle.get(), time.monotonic()
        description, faults = worker.run(index)
        idle.put(worker)
        verdict, seconds = "FAILED" if faults else "ok", time.monotonic() - start
        lines = [f"{verdict} {index} in {seconds:.0f} s: {description}", *faults]
        if faults:
            lines.append(f'make fuzz FUZZ="{repeat} --first {index} --cases 1"')
        if faults or arguments.verbose:
            print("\n    ".join(lines), flush=True)
        return not faults

    print(f"Fuzzing with {repeat}", flush=True)
    with concurrent.futures.ThreadPoolExecutor(arguments.workers) as pool:
        passed = sum(pool.map(passes, range(arguments.first, arguments.first + arguments.cases)))
    for worker in workers:
        worker.stop()
    print(f"{passed} passed, {arguments.cases - passed} failed")
    return int(passed < arguments.cases)
