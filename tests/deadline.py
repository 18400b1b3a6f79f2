"""A pytest plugin that starts no test after TEST_DEADLINE, in seconds since 1970.

Every test function runs one case before any runs a second, so a slow machine loses depth first.
"""

import collections
import os
import time
import zlib

import pytest

_REASON = "TEST_DEADLINE has passed"
_DEADLINE = float(os.environ.get("TEST_DEADLINE") or 0)


def pytest_configure(config):
    if _DEADLINE and config.getoption("dist") != "no":
        # Work stealing would start a worker in the middle of the order.
        config.option.dist, config.option.maxschedchunk = "load", 2


@pytest.hookimpl(trylast=True)  # After deselection.
def pytest_collection_modifyitems(items):
    if not _DEADLINE:
        return
    counts, rounds = collections.Counter(), {}
    for item in sorted(items, key=lambda x: zlib.crc32(x.nodeid.encode())):
        kind = item.function, bool(item.get_closest_marker("gpu"))
        rounds[item] = counts[kind].bit_length()  # Rounds double, to keep neighbours together.
        counts[kind] += 1
    items.sort(key=rounds.get)


def pytest_runtest_setup():
    if _DEADLINE and time.time() > _DEADLINE:
        pytest.skip(_REASON)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(_REASON in str(report.longrepr) for report in skipped):
        terminalreporter.write_sep("!", f"{count} tests did NOT run: {_REASON}", red=True)
