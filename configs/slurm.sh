#!/usr/bin/env bash
#SBATCH --job-name=flashpipe
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=48:00:00
#
# From a clone on a shared file system, with its environment active:
#     sbatch configs/slurm.sh RECIPE [key=value ...]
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
# One launcher per machine. The inner shell reads SLURM_NODEID, which differs between them.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    "${options[@]}" scripts/finetune.py "$@"
