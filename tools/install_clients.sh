#!/bin/sh
# Builds an environment with GluonTS, GluonNLP, Sockeye and d2l.
#
#     tools/install_clients.sh PYTHON FOLDER
#
# These versions need NumPy 1.23, so PYTHON is 3.10 or 3.11. It uses the native core that is
# already compiled in the checkout.
set -eu
"$1" -m venv "$2"
pip="$2/bin/python -m pip install --quiet"
GLUON_MP_ISA=none $pip --editable ".[cpu]" pytest hypothesis matplotlib scipy "numpy==1.23.5" \
    gluonts==0.14.4 pandas==2.0.3 pydantic==1.10.18 toolz portalocker pyyaml sacremoses packaging \
    ipython matplotlib-inline requests
# Skip these packages' dependencies, because they pin other versions of MXNet and NumPy.
$pip --no-deps gluonnlp==0.10.0 sockeye==2.3.24 sacrebleu==1.4.14 d2l==0.17.6
