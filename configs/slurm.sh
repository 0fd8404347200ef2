#!/usr/bin/env bash
#SBATCH --job-name=flashpipe
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=48:00:00
#SBATCH --signal=B:USR1@900
#
# From a clone on a shared file system, with its environment active:
#     sbatch configs/slurm.sh RECIPE [key=value ...]
# Fifteen minutes before the time limit, the run saves a checkpoint and ends. To go on, submit it again with
# training.resume_from_checkpoint=true.
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
options=(
    --config_file configs/accelerate.yaml
    --num_machines "$SLURM_NNODES"
    --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE))
    --main_process_ip "${hosts%%$'\n'*}"
    --main_process_port "${MASTER_PORT:-29500}"
    --rdzv_backend static
)

# Slurm signals this script, on the first machine. It passes that to the ranks there, which tell the others, and not
# to their launcher, which would kill them 30 s later.
FIRST_LAUNCHER=$(mktemp)
export FIRST_LAUNCHER
trap 'rm -f "$FIRST_LAUNCHER"' EXIT
trap 'pkill -TERM -P "$(cat "$FIRST_LAUNCHER")" || true' USR1

# One launcher per machine. The inner shell reads SLURM_NODEID, which differs between them.
launch='
    if [ "$SLURM_NODEID" = 0 ]; then echo $$ > "$FIRST_LAUNCHER"; fi
    exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"'
# srun doesn't inherit the job's cores.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c "$launch" launch \
    "${options[@]}" scripts/finetune.py "$@" &
step=$!
while kill -0 "$step" 2> /dev/null; do wait "$step" || true; done  # a signal ends a wait early
wait "$step"
