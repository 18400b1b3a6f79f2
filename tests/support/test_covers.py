import itertools
import subprocess
import sys

import pytest

from covers import cover
from programs import SUPPORT


@pytest.mark.parametrize(("strength", "most"), [(0, 1), (1, 5), (2, 27), (4, 120)])
def test_a_cover_is_small_and_has_every_combination(strength, most):
    cases = list(itertools.product("ab", "cde", "fghi", "jklmn"))
    chosen = [cases[i] for i in cover(cases, strength)]
    wanted, found = (
        {x for case in some for x in itertools.combinations(case, strength)}
        for some in (cases, chosen)
    )
    assert found == wanted
    assert len(chosen) <= most


@pytest.mark.parametrize(("flags", "count"), [([], 2 * 3), (["--exhaustive"], 2 * 9)])
def test_each_implementation_gets_its_own_cover(tmp_path, flags, count):
    (tmp_path / "test_it.py").write_text("""if True:
    import pytest
    @pytest.mark.each_value
    @pytest.mark.parametrize("implementation", ["a", "b"])
    @pytest.mark.parametrize(("x", "y"), [(1, 1), (1, 2), (2, 2)])
    @pytest.mark.parametrize("z", [[], {}, None])
    def test(implementation, x, y, z): pass""")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "covers", str(tmp_path), *flags]
    assert f"\n{count} passed" in subprocess.check_output(command, cwd=SUPPORT, text=True)
