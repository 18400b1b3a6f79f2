#!/bin/sh
# Runs the matrix of transformations, meshes, export and caches under the oldest and the newest
# supported JAX, and has the newest load programs that the oldest exported.
set -eu
cd "$(dirname "$0")/.."
oldest=$(sed -n 's/.*"jax>=\([0-9.]*\)".*/\1/p' pyproject.toml)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

run_matrix() {  # (name, Python, requirement)
  "$2" -m venv "$work/$1"
  "$work/$1/bin/pip" install --quiet --disable-pip-version-check --editable ".[test]" "$3"
  "$work/$1/bin/python" -c 'import jax; print("JAX", jax.__version__)'
  "$work/$1/bin/pytest" -q -n auto --dist worksteal -m "not gpu" \
    tests/test_transformations.py tests/test_vmap.py tests/test_sharding.py \
    tests/test_special_layouts.py tests/test_processes.py tests/test_export.py tests/test_caches.py
}

run_matrix oldest "${PYTHON:-python3}" "jax==$oldest"
"$work/oldest/bin/python" tests/stored_programs.py write "$work"

# Python 3.11 can install no later JAX than the oldest.
for python in "${PYTHON:-python3}" python3.12 python3.13 python3.14 \
  "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python3; do
  if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
    run_matrix newest "$python" jax
    "$work/newest/bin/python" tests/stored_programs.py lower "$work"
    exit
  fi
done
echo "The newest JAX was NOT tested: it needs Python 3.12 or later, and none was found." >&2
