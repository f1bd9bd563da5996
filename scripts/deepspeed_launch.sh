#!/usr/bin/env bash
# Runs a megalm command through DeepSpeed's launcher, on the hosts of a hostfile.
#
#   bash scripts/deepspeed_launch.sh HOSTFILE COMMAND [ARGUMENT ...]
#
# With several hosts, each needs this folder and this Python at the same paths, and the first needs pdsh.
#   MASTER_ADDR, MASTER_PORT   where the ranks meet (default: the first host, and 29500)
#   SSH_PORT                   if it is not 22
#   PYTHON                     the interpreter (default: python3)
set -euo pipefail

hostfile=${1:?give a hostfile}
shift
for argument in "$@"; do
  if [[ ! $argument =~ ^[[:alnum:]_./=:,+@-]+$ ]]; then
    echo "pdsh could change the argument $argument. Put it in a config, or use megalm's own --hostfile." >&2
    exit 2
  fi
done
python=$("${PYTHON:-python3}" "$(dirname "${BASH_SOURCE[0]}")/find_python.py" deepspeed)

# The launcher would answer a missing hostfile with one local rank, and reads only the plainest form.
plain=$(mktemp)
forwarded=$(mktemp)
trap 'rm -f "$plain" "$forwarded"' EXIT
"$python" -c 'import sys; from megalm.runtime.errors import UserError; from megalm.runtime.launch import read_hostfile
try: hosts = read_hostfile(sys.argv[1])
except UserError as error: print(f"megalm: {error}", file=sys.stderr); sys.exit(2)
for host in hosts: print(f"{host.target} slots={len(host.ranks)}")' "$hostfile" >"$plain"
remote=$(grep -qvE '^(localhost|127\.0\.0\.1) ' "$plain" && echo --force_multi || true)

# The launcher forwards few variables, and those of one file. The user's own lines come last, and so win.
# Each rank finds its own interface for gloo.
"$python" -c 'from megalm.runtime.environment import tuning_variables
for name, value in tuning_variables().items():
    if name != "GLOO_SOCKET_IFNAME": print(f"{name}={value}")' >"$forwarded"
for own in ~/"${DS_ENV_FILE:-.deepspeed_env}" "${DS_ENV_FILE:-.deepspeed_env}"; do
  [[ ! -f $own ]] || grep = "$own" >>"$forwarded" || true
done
export DS_ENV_FILE=$forwarded

"$python" -m deepspeed.launcher.runner --hostfile "$plain" ${remote:+"$remote"} --no_ssh_check \
  --master_addr "${MASTER_ADDR:-$(sed -n '1{s/ .*//;s/.*@//;p}' "$plain")}" --master_port "${MASTER_PORT:-29500}" \
  ${SSH_PORT:+--ssh_port "$SSH_PORT"} --module megalm "$@"
