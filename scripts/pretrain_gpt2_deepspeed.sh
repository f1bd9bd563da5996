#!/usr/bin/env bash
# Pretrains with DeepSpeed's engine and launcher, on the hosts of a hostfile. Run again, it resumes.
#
#   bash scripts/pretrain_gpt2_deepspeed.sh HOSTFILE CONFIG [KEY=VALUE ...]
#
# Every host needs this folder and this Python at the same paths, and the first needs pdsh. Variables:
#   MASTER_ADDR, MASTER_PORT   where the ranks meet (default: the first host, and 29500)
#   SSH_PORT                   if it is not 22
#   PYTHON                     the interpreter (default: python3)
set -euo pipefail

if (($# < 2)); then
  sed -n '2,/^set/s/^# \{0,1\}//p' "${BASH_SOURCE[0]}" >&2
  exit 2
fi
hostfile=$1 config=$2
shift 2
for argument in "$config" "$@"; do
  if [[ ! $argument =~ ^[[:alnum:]_./=:,+@-]+$ ]]; then
    echo "pdsh could change the argument $argument. Put it in the config, or use megalm train --hostfile." >&2
    exit 2
  fi
done
python=$("${PYTHON:-python3}" "$(dirname "${BASH_SOURCE[0]}")/find_python.py" deepspeed)

# The launcher would answer a missing hostfile with one local rank, and reads only the plainest form.
plain=$(mktemp)
trap 'rm -f "$plain"' EXIT
"$python" -m megalm train "$config" parallel.backend=deepspeed "$@" --hostfile "$hostfile" --dry-run >/dev/null
"$python" -c 'import sys; from megalm.launch import read_hostfile
for host in read_hostfile(sys.argv[1]): print(f"{host.target} slots={len(host.ranks)}")' "$hostfile" >"$plain"

"$python" -m deepspeed.launcher.runner --hostfile "$plain" --force_multi --no_ssh_check \
  --master_addr "${MASTER_ADDR:-$(sed -n '1{s/ .*//;s/.*@//;p}' "$plain")}" --master_port "${MASTER_PORT:-29500}" \
  ${SSH_PORT:+--ssh_port "$SSH_PORT"} --module megalm train "$config" parallel.backend=deepspeed "$@"
