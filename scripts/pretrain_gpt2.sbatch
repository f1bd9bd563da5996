#!/usr/bin/env bash
# Trains under Slurm, one task a GPU. Before its time is up, or when it is pre-empted, it saves and requeues.
#
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --time 24:00:00 \
#       scripts/pretrain_gpt2.sbatch CONFIG [KEY=VALUE ...]
#
# PYTHON names an interpreter that has megalm (default: .venv/bin/python if it is there, or else python3).
# Where a step and a save take over five minutes, ask for an earlier warning: --signal B:USR1@900.
#SBATCH --job-name=megalm
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

if [[ -z ${PYTHON:-} ]]; then
  [[ -x .venv/bin/python ]] && PYTHON=.venv/bin/python || PYTHON=python3
fi
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# --kill-on-bad-exit ends the job when a rank is killed. Under NCCL the others would wait for it.
# --gpu-bind=none shows each task all of its node's GPUs, which NCCL needs for NVLink, even after --gpus-per-task.
srun --kill-on-bad-exit=1 --gpu-bind=none "$PYTHON" -m megalm train "$@" &
ranks=$!
# srun hands USR1 on to its tasks, where TERM would make it kill them.
signalled=
trap 'signalled=yes; kill -USR1 "$ranks" 2>/dev/null' USR1 TERM

# A signal ends a wait, and the ranks have yet to save.
while kill -0 "$ranks" 2>/dev/null; do wait "$ranks"; done
wait "$ranks"
status=$?

# A pre-emption signals the ranks, and not this script.
job=$(scontrol show job "$SLURM_JOB_ID")
[[ ! $job =~ PreemptTime=[0-9] ]] || signalled=yes
# 75 is interrupted; above 128, the signal came before the ranks could take it. scancel sends TERM too, but
# then the job no longer counts as running.
if [[ $signalled && ($status == 75 || $status -gt 128) && $job == *JobState=RUNNING* ]]; then
  echo "Requeueing job $SLURM_JOB_ID." >&2
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
