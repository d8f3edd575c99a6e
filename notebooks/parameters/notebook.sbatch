#!/bin/bash
# Runs a notebook on each node of a SLURM job, and requeues the job at its time limit until the notebook has finished.
# The arguments are those of `workbench run`, without the output. From the folder of the notebooks:
#
#   sbatch --nodes=2 parameters/notebook.sbatch train_gpt.ipynb -f parameters/train_gpt.yaml \
#       -p source /shared/text -p out /shared/gpt -p dp 16
#
# Options that you give to sbatch override these:
#SBATCH --job-name=workbench
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the limit, SIGTERM has the ranks save their step.
#SBATCH --signal=TERM@300
set -uo pipefail

notebook=${1:?Give a notebook, and then its parameters.}
shift
attempt=$((${SLURM_RESTART_COUNT:-0} + 1))
name=$(basename "$notebook" .ipynb)-$SLURM_JOB_ID-attempt$attempt
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# Each node saves an output notebook of its own. The node count, its rank and node 0's address come from SLURM.
srun bash -c 'exec workbench run "$1" "$0-node$SLURM_PROCID.ipynb" "${@:2}"' "$name" "$notebook" "$@"
status=$?

# `workbench run` ends with 143 after SIGTERM. A notebook that has failed, finished or been stopped is not repeated.
if ((status == 143)); then
    if ((attempt < ${MAX_ATTEMPTS:-50})); then
        echo "Attempt $attempt has ended, and the job is requeued. To prevent the next: scancel $SLURM_JOB_ID" >&2
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "The notebook has not finished in $attempt attempts; submit it again, or raise MAX_ATTEMPTS." >&2
    fi
fi
exit "$status"
