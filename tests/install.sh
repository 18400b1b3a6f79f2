#!/bin/sh
# Installs the committed tree from a git URL, as a wheel, as an sdist, and with no compiler. It
# uses each outside the checkout.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv env
export PATH="$work/env/bin:$PATH" PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1

use() {
  python - "$1" <<'PYTHON'
import pathlib, sys
import jax, numpy, jax_fused
from jax_fused._runtime.handler import library

package = pathlib.Path(jax_fused.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
assert library().jax_fused_cuda_execute
x = numpy.ones((8, 8), "float16")
assert (jax_fused.lora_matmul(x, x, x, x, implementation="interpret") == 72).all()
attend = jax.jit(lambda x: jax_fused.dot_product_attention(x, x, x, implementation="triton"))
assert "jax_fused_launch" in jax_fused.export(attend, target="sm_90")(x[None]).mlir_module()
print(f"Installed from {sys.argv[1]}: it works with JAX {jax.__version__}.")
PYTHON
}

pip install build "git+file://$checkout"
use "a git URL"

pip uninstall --yes jax_fused
git clone --quiet "$checkout" source
python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
pip install dist/*.whl
use "a wheel"

pip uninstall --yes jax_fused
pip install --no-cache-dir dist/*.tar.gz
use "an sdist"

pip uninstall --yes jax_fused
CXX=/bin/false pip install --no-cache-dir "./source[jax-triton]"
python -m jax_fused --json >report.json
grep '"verdict": "the native library was not built' report.json
