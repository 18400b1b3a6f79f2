"""Collects the findings from a process of their own, since a faulty kernel may abort or hang it."""

import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

from jax_fused._report import findings
from jax_fused._report.compile_ahead import compile_share

Report = dict[str, Any]

_MOST_HELPERS = 10  # Each imports JAX and Triton.


def make_report(timeout: float, *, is_all: bool) -> Report:
    report: Report = {"ok": False, "versions": findings.versions()}
    report |= {"abi": None, "launchers": {}, "launcher": None}
    report |= {name: [] for name in ("devices", "checks", "notes", "faults")}
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(sender, is_all), daemon=True)
    worker.start()
    sender.close()
    step, helpers = "starting Python", []
    try:
        while receiver.poll(timeout):
            key, value = receiver.recv()
            if key == "done":
                break
            if key == "step":
                step = value
                print(f"{step} ...", file=sys.stderr)
            elif key == "target":
                helpers = _start_helpers(context, value, is_all)
            elif isinstance(report[key], list):
                report[key].append(value)
            else:
                report[key] = value
        else:
            report["faults"].append(f"Gave up after {timeout:g} s of {step}.")
    except EOFError:
        worker.join(timeout)
        code = worker.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        report["faults"].append(f"The process died ({cause}) while {step}.")
    finally:
        for process in (worker, *helpers):
            process.kill()
    return report | {"ok": not report["faults"]}


def _start_helpers(context: Any, target: dict[str, Any], is_all: bool) -> list[Any]:
    count = min(len(os.sched_getaffinity(0)) - 1, _MOST_HELPERS)
    helpers = [
        context.Process(target=compile_share, args=(target, is_all, i, count), daemon=True)
        for i in range(count)
    ]
    for helper in helpers:
        helper.start()
    return helpers


def _work(sender: Connection, is_all: bool) -> None:
    os.dup2(2, 1)  # A driver may print, and the JSON must stand alone.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The GPU may be in use.
    for finding in findings.findings(is_all):
        sender.send(finding)
    sender.send(("done", None))
