#!/usr/bin/env bash
# Pretrains with DeepSpeed's engine and launcher, on the hosts of a hostfile. Run again, it resumes.
#
#   bash scripts/pretrain_gpt2_deepspeed.sh HOSTFILE CONFIG [KEY=VALUE ...]
#
# scripts/deepspeed_launch.sh says what the hosts need, and which variables it reads.
set -euo pipefail

if (($# < 2)); then
  sed -n '2,/^set/s/^# \{0,1\}//p' "${BASH_SOURCE[0]}" >&2
  exit 2
fi
hostfile=$1 config=$2
shift 2
scripts=$(dirname "${BASH_SOURCE[0]}")
python=$("${PYTHON:-python3}" "$scripts/find_python.py" deepspeed)

"$python" -m megalm train "$config" parallel.backend=deepspeed "$@" --hostfile "$hostfile" --dry-run >/dev/null
exec bash "$scripts/deepspeed_launch.sh" "$hostfile" train "$config" parallel.backend=deepspeed "$@"
