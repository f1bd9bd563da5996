#!/usr/bin/env bash
# Installs every extra and test oracle, and runs the tests. Arguments go to pytest: -m 'not slow' is quick.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=$("${PYTHON:-python3}" scripts/find_python.py test)
exec "$python" -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
