#!/bin/sh
# Builds one wheel, and tests it under the oldest and the newest supported JAX and Triton. The newest
# also loads programs that the oldest exported.
set -eu
cd "$(dirname "$0")/.."

# Python 3.11 can install no later JAX than the oldest.
for newer in "${PYTHON:-python3}" python3.12 python3.13 python3.14 \
  "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python3 ""; do
  "$newer" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && break
done
if [ -z "$newer" ]; then
  echo "The newest JAX needs Python 3.12 or later. Put one on the PATH, or in pyenv." >&2
  exit 1
fi

oldest() { sed -n "s/.*\"$1>=\([0-9.]*\)[\";].*/$1==\1/p" pyproject.toml; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1 JAX_PLATFORMS=cpu

install() {  # (name, Python, requirements...)
  env=$work/$1 && "$2" -m venv "$env" && shift 2
  "$env/bin/pip" install --no-compile pytest pytest-timeout pytest-xdist flatbuffers msgpack "$@"
}
check() {  # (name, pytest's arguments...)
  bin=$work/$1/bin && shift
  "$bin/pip" install --no-deps "$work"/*.whl
  (cd "$work" && "$bin/python" -m jax_fused)
  "$bin/pytest" -q -n auto --dist worksteal -p no:cacheprovider "$@"
}

install newest "$newer" jax triton jax-triton &
installing=$!
install oldest "${PYTHON:-python3}" "$(oldest jax)" "$(oldest triton)" "$(oldest jax-triton)"
"$work/oldest/bin/pip" wheel --no-deps --wheel-dir "$work" .
wait $installing

# `make test` has the oldest JAX or the newest, and the newest Triton. So the oldest Triton must
# compile the kernels, and the newest JAX must transform, shard and export them.
(
  check oldest -m "oldest_triton and not gpu" tests/targets tests/gemm tests/extend \
    tests/ops/test_every_op.py
  "$work/oldest/bin/python" tests/support/stored_programs.py write "$work"
) >"$work/oldest.log" 2>&1 &
checking=$!
trap 'wait; cat "$work/oldest.log"; rm -rf "$work"' EXIT
check newest -m "not (gpu or targets or integration)" tests/op tests/runtime/test_export.py \
  tests/runtime/test_launchers.py tests/kernel tests/extend tests/ops/test_special_layouts.py
wait $checking
"$work/newest/bin/python" tests/support/stored_programs.py lower "$work"
