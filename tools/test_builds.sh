#!/bin/sh
# Runs the native tests on each lesser build that this CPU runs. `make test` has the fastest.
#
#     tools/test_builds.sh PYTHON [PYTEST ARGUMENTS]
#
# oneDNN's limit on instructions gives the core, oneDNN and MXNet what such a CPU would get.
set -eu
python=$1
shift
limits=$("$python" -c '
from gluon_mp._native.builds import BUILDS, runnable
print(*(BUILDS[name].limits[0] for name in runnable()[1:]))')

for limit in $limits; do
    export DNNL_MAX_CPU_ISA=$limit
    "$python" -m gluon_mp | grep "native core"
    "$python" -m pytest -q -m native "$@"
done
