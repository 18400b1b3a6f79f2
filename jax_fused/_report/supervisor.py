"""Collects the findings from a process of their own, since a faulty kernel may abort or hang it."""

import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

from jax_fused._report import findings

Report = dict[str, Any]


def make_report(timeout: float, *, is_all: bool) -> Report:
    report: Report = {"ok": False, "versions": findings.versions()}
    report |= {"abi": None, "launchers": {}, "launcher": None}
    report |= {name: [] for name in ("devices", "checks", "notes", "faults")}
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(sender, is_all), daemon=True)
    worker.start()
    sender.close()
    step = "starting Python"
    try:
        while receiver.poll(timeout):
            key, value = receiver.recv()
            if key == "done":
                break
            if key == "step":
                step = value
                print(f"{step} ...", file=sys.stderr)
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
        worker.kill()
    return report | {"ok": not report["faults"]}


def _work(sender: Connection, is_all: bool) -> None:
    os.dup2(2, 1)  # A driver may print, and the JSON must stand alone.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The GPU may be in use.
    for finding in findings.findings(is_all):
        sender.send(finding)
    sender.send(("done", None))
