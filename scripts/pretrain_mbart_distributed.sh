#!/usr/bin/env bash
# Pretrains mBART by denoising, on two tensor-parallel ranks or on all GPUs. Run again, it resumes.
#
#   bash scripts/pretrain_mbart_distributed.sh [KEY=VALUE ...] [--max-restarts N]
#   bash scripts/pretrain_mbart_distributed.sh 'data.mono={en: a.en, de: a.de}' run.dir=runs/ende
#
# Arguments go to `megalm train`. With no data it uses the text that ships with Python. CONFIG, RUN_DIR, NPROC,
# TENSOR, PYTHON and the variables for several hosts are those of pretrain_gpt2_distributed.sh.
set -euo pipefail

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ ${1:-} == -h || ${1:-} == --help ]]; then
  sed -n '2,/^set/s/^# \{0,1\}//p' "${BASH_SOURCE[0]}"
  exit
fi
if [[ -n ${DATA:-} ]]; then
  echo "mBART needs each file's language, so give 'data.mono={en: FILE}' in place of DATA." >&2
  exit 2
fi
QUICK_START=mbart_quickstart exec bash "$scripts/pretrain_gpt2_distributed.sh" "$@"
