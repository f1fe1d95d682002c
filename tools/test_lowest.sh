#!/usr/bin/env bash
# Test the package with each requirement at its lower bound. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${LOWEST_VENV:-.tools/lowest}
[ -x "$venv/bin/python" ] || python3 -m venv "$venv"
"$venv/bin/python" -m pip install -q uv
install=("$venv/bin/uv" pip install -q --python "$venv/bin/python")
"${install[@]}" --resolution lowest-direct -e .
"${install[@]}" pytest pytest-xdist hypothesis beautifulsoup4 mistune timm tensorboard
# Left out are the tests of our tools and against peers, whose requirements would raise ours.
OMP_NUM_THREADS=1 "$venv/bin/python" -m pytest -q --numprocesses logical --disable-warnings \
  --ignore tests/site -k "not nngeometry and not curvlinops and not wheel" "$@"
