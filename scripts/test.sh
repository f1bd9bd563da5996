#!/usr/bin/env bash
# Installs every extra and test oracle, and runs the tests. Arguments go to pytest, except for
# --quick, which selects the subset that tests/conftest.py lists.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
arguments=()
for argument in "$@"; do
  if [[ $argument == --quick ]]; then
    arguments+=(-m quick)
  else
    arguments+=("$argument")
  fi
done
python=$("${PYTHON:-python3}" scripts/find_python.py test)
exec "$python" -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "${arguments[@]}"
