#!/usr/bin/env bash
# Builds a manylinux wheel in dist/, with the native core for every kind of CPU.
# Usage: tools/build_wheel.sh PYTHON
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$1" -m venv "$work/tools"
export PATH=$work/tools/bin:$PATH
pip install --quiet auditwheel build patchelf wheel

# By way of the source archive, so that nothing left in build/ gets in.
GLUON_MP_REQUIRE_NATIVE=1 python -m build --outdir "$work/plain"
# ctypes loads the core, so one wheel serves every version of Python.
wheel tags --remove --python-tag py3 --abi-tag none "$work"/plain/*.whl
# oneDNN comes from the wheel that we depend on, and OpenMP must be the copy that MXNet loads:
# a second one would start threads of its own, to spin against MXNet's.
auditwheel repair --exclude libdnnl.so.3 --exclude libgomp.so.1 --wheel-dir dist "$work"/plain/*.whl
