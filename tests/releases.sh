#!/bin/sh
# Builds one wheel, and tests it under the oldest and the newest supported JAX and Triton. The newest
# also loads programs that the oldest exported.
set -eu
cd "$(dirname "$0")/.."
oldest() { sed -n "s/.*\"$1>=\([0-9.]*\)[\";].*/$1==\1/p" pyproject.toml; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
"${PYTHON:-python3}" -m venv "$work/builder"
"$work/builder/bin/pip" wheel --no-deps --wheel-dir "$work" .
wheel=$(echo "$work"/*.whl)

run_matrix() {  # (name, Python, ops to leave out of the tests that ops share, requirements...)
  env=$work/$1 && "$2" -m venv "$env" && left_out=$3 && shift 3
  "$env/bin/pip" install "$wheel[test]" "$@"
  "$env/bin/pip" install --upgrade "$@"  # Past the limit that the flax extra sets.
  (cd "$work" && "$env/bin/python" -m jax_fused)
  "$env/bin/pytest" -q -n auto --dist worksteal -m "not gpu and not matrix" \
    -k "test_scan_spans or not ($left_out)" \
    tests/test_transformations.py tests/test_vmap.py tests/test_sharding.py \
    tests/test_special_layouts.py tests/test_processes.py tests/test_export.py tests/test_caches.py \
    tests/test_launchers.py tests/test_jax_triton.py tests/test_tracing.py tests/test_targets.py \
    tests/test_attention_layouts.py tests/test_attention_properties.py \
    tests/test_scan_spans.py tests/test_adapter_targets.py tests/test_adapter_layouts.py \
    tests/test_serving_targets.py tests/test_time_layouts.py
}

# To save time, one step stands for all three. The self-check runs every op under each Triton.
other_steps="selective_scan_step or causal_conv1d_step"
(
  [ -z "${TEST_DEADLINE:-}" ] || TEST_DEADLINE=$((($(date +%s) + TEST_DEADLINE) / 2))  # Its half.
  run_matrix oldest "${PYTHON:-python3}" "$other_steps or ssd_scan or causal_conv1d" \
    "$(oldest jax)" "$(oldest triton)" "$(oldest jax-triton)"
)
"$work/oldest/bin/python" tests/stored_programs.py write "$work"

# Python 3.11 can install no later JAX than the oldest.
for python in "${PYTHON:-python3}" python3.12 python3.13 python3.14 \
  "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python3; do
  if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
    run_matrix newest "$python" "$other_steps" jax
    "$work/newest/bin/python" tests/stored_programs.py lower "$work"
    exit
  fi
done
echo "The newest JAX was NOT tested: it needs Python 3.12 or later, and none was found." >&2
