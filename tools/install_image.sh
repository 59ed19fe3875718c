#!/usr/bin/env bash
# The Dockerfile's last step: installs the wheel in dist/ on Ubuntu, with the MXNet of one extra.
# Usage: tools/install_image.sh EXTRA
set -euo pipefail
wheels=("$(dirname "$0")"/../dist/*.whl)

apt-get update
apt-get install -y --no-install-recommends \
    ca-certificates libgl1 libglib2.0-0 libgomp1 libquadmath0 python3-venv
rm -rf /var/lib/apt/lists/*
python3 -m venv /opt/gluon-mp
/opt/gluon-mp/bin/pip install --no-cache-dir "${wheels[0]}[$1,examples]"
ln -s /opt/gluon-mp/bin/gluon-mp /usr/local/bin/
