"""Bounds checks and tracing compile away: the binaries equal those of a package without them."""

import json

import pytest

from programs import install, outputs_of, start_python

WITHOUT_SWITCHES = [
    (
        "_device/addressing.py",
        "        _check_indices(layout, indices, when, covers)\n",
        "        pass\n",
    ),
    ("_device/addressing.py", "1 if layout.checked_as else stages", "stages"),
    ("_device/sm90/wgmma.py", "[232, 40] if layout.checked_as else [240, 24]", "[240, 24]"),
    ("_device/sm90/pipeline.py", "    _check_coordinates(view, at)\n", ""),
    ("_kernel/entry.py", "if specialization.traced:", "if False:"),
]
SCRIPT = """
    import catalog, hashlib, jax_fused, json, programs, re
    assert jax_fused.__file__.startswith(os.getcwd())
    digests = []
    for op in (op for op in catalog.OPS if op.name in sys.argv[2:]):
        function = catalog.with_gradients(op.using("triton"))
        text = programs.lowered_for(sys.argv[1], function, op.inputs("bfloat16")).as_text()
        images = re.findall('image = "(.*?)", plan', text)
        assert len(images) == op.launches(sys.argv[1] == "sm_90")
        digests += [hashlib.sha256(image.encode()).hexdigest() for image in images]
    print(json.dumps(digests))"""


@pytest.mark.parametrize(("target", "ops"), [("sm_90", ["attention"]), ("gfx942", ["ssd_scan"])])
def test_the_machine_code_is_the_same(target, ops, tmp_path):
    folders = install(tmp_path / "whole"), install(tmp_path / "bare", *WITHOUT_SWITCHES)
    variables = {"JAX_PLATFORMS": "cpu", "JAX_FUSED_CHECK_BOUNDS": 0}
    started = (start_python(SCRIPT, target, *ops, cwd=x, **variables) for x in folders)
    whole, bare = map(json.loads, outputs_of(*started))
    assert whole
    assert whole == bare
