#!/usr/bin/env bash
# Before a release: installs the last commit into clean environments, and trains outside the checkout.
#
#   bash scripts/check_install.sh [TORCH]      such as torch==2.13.0; by default the newest
set -euo pipefail

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$repo" source
"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet "${1:-torch}" build
env/bin/python -m build --outdir dist source >/dev/null
rm -rf source

for package in dist/*.whl dist/*.tar.gz "git+file://$repo"; do
  env/bin/pip install --quiet "$package"
  env/bin/megalm train quickstart train.steps=20 optim.warmup_steps=2 parallel.tensor=2 --nproc 2
  env/bin/megalm generate runs/quickstart --prompt "The " --max-new-tokens 10
  env/bin/pip uninstall --quiet --yes megalm
  rm -rf runs
  echo "$package works." >&2
done
env/bin/pip install --quiet "$(echo dist/*.whl)[all]"
env/bin/pip check
