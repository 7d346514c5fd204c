#!/bin/sh
# Installs what builds, runs and verifies engines, without TensorFlow or TensorRT-RTX.
#   deploy/install-light.sh FOLDER [PYTHON]
set -eu
source=$(dirname "$0")/..

# With the system's packages, since that is where JetPack puts TensorRT.
"${2:-python3}" -m venv --system-site-packages "$1"
"$1/bin/python" -m pip install --quiet --requirement "$source/deploy/light-requirements.txt"
"$1/bin/python" -m pip install --quiet --no-deps "$source"
