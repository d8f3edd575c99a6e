#!/bin/bash
# Trains GPT-2 124M on two nodes. From the folder of the notebooks:
#
#   sbatch parameters/train_gpt.sbatch /shared/text /shared/gpt
#
# Submit it again to continue, with any number of nodes that divides the batch.
#SBATCH --job-name=train-gpt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
# Two minutes before the limit, SIGTERM has the ranks save their step.
#SBATCH --signal=TERM@120
set -euo pipefail

export SOURCE="$1" OUT="$2" REPLICAS=$((SLURM_NNODES * SLURM_GPUS_PER_NODE))
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# One papermill a node, each with an output notebook of its own. Node count, rank and address come from SLURM.
srun bash -c 'exec papermill train_gpt.ipynb "train_gpt-$SLURM_JOB_ID-node$SLURM_NODEID.ipynb" \
    -f parameters/train_gpt.yaml -p dp "$REPLICAS" -r source "$SOURCE" -r out "$OUT"'
