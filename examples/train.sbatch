#!/bin/bash
# Trains on a Slurm cluster, and goes on from its checkpoint after a pre-emption or at its time limit:
#
#   sbatch --ntasks 16 train.sbatch model.onnx --data train.npz --loss next-token --out tuned.onnx
#
#SBATCH --job-name=onnxfit
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120

# The ranks save when they are signalled. This script must outlive them.
trap : TERM

# A requeued job keeps its number. The folder must be one that all nodes see. For MPICH, set SLURM_MPI_TYPE=pmi2.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit=0 \
  onnxfit train "$@" --checkpoint "checkpoint-$SLURM_JOB_ID" --resume
status=$?

# 128 plus SIGUSR1 or SIGTERM. Slurm refuses this for a job that has been cancelled, or that it has requeued itself.
if ((status == 138 || status == 143)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
