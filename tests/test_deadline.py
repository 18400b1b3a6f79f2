import re
import time

import pytest

from programs import python

SUITE = """
import pytest

@pytest.mark.parametrize("case", range(3))
def test_early(case): pass

@pytest.mark.parametrize("case", range(2))
def test_late(case): pass
"""


@pytest.mark.parametrize(
    ("seconds_left", "order"),
    [(None, "early early early late late"), (3600, "early late early late early"), (-1, "")],
)
def test_breadth_comes_first_and_what_is_left_out_is_counted(seconds_left, order, tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    deadline = time.time() + seconds_left if seconds_left else ""
    script = "import pytest; pytest.main(['-v', '-p', 'deadline', sys.argv[1]])"
    output = python(script, tmp_path, TEST_DEADLINE=deadline)
    assert re.findall(r"test_(\w+)\[\d\] PASSED", output) == order.split()
    assert ("5 tests did NOT run" in output) == (not order)
