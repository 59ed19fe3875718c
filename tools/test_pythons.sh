#!/bin/sh
# Runs the suite on Python 3.10, with the oldest versions that the metadata allows, and on 3.12.
#
#     tools/test_pythons.sh PYTHON [PYTEST ARGUMENTS]
#
# Each is `python3.X` from the PATH, or else conda-forge's through micromamba. The core is the
# checkout's own: it does not depend on Python.
set -eu
uv="$1 -m uv"
"$1" -m pip install --quiet uv
shift

for pair in 3.10:lowest-direct 3.12:highest; do
    version=${pair%:*} folder=$PWD/.venv-${pair%:*}
    if [ ! -f "$folder/installed" ]; then
        base=python$version
        if ! "$base" -V >/dev/null 2>&1; then
            micromamba create --quiet --yes --prefix "$folder-base" --channel conda-forge "python=$version"
            base=$folder-base/bin/python
        fi
        $uv venv --quiet --clear --python "$base" "$folder"
        install="$uv pip install --quiet --python $folder"
        $install --resolution "${pair#*:}" --requirement pyproject.toml --extra cpu
        $uv pip freeze --quiet --python "$folder" | grep -iE '^(numpy|ml.dtypes|safetensors|joblib)==' >"$folder/pins"
        GLUON_MP_ISA=none $install --constraint "$folder/pins" --editable ".[examples,dev]"
        touch "$folder/installed"
    fi
    cat "$folder/pins"
    "$folder/bin/python" -m pytest -q "$@"
done
