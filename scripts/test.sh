#!/usr/bin/env bash
# Installs the extras and the test oracles, and runs the tests. Arguments go to pytest, except for these:
#
#   --quick           runs the subset that tests/conftest.py lists
#   --torch VERSION   runs on that torch, such as 2.11 or newest, in its own environment: .venv/torch-VERSION
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
environment=(test)
arguments=(--numprocesses auto --maxprocesses 4 --dist worksteal)
while (($#)); do
  case $1 in
    --quick) arguments+=(-m quick) ;;
    --torch=*) environment+=("$1") ;;
    --torch)
      environment+=("--torch=${2:-}")
      (($# == 1)) || shift
      ;;
    *) arguments+=("$1") ;;
  esac
  shift
done
python=$("${PYTHON:-python3}" scripts/find_python.py "${environment[@]}")
exec "$python" -m pytest "${arguments[@]}"
