#!/bin/bash
# Run a driver as a Slurm job, so that it outlasts your login. It submits the workers itself.
#
#   export VOLPROC_DB=$(cat ~/volproc-db/url)
#   sbatch scripts/cluster/driver.sbatch python my_graph.py
#   sbatch scripts/cluster/driver.sbatch volproc segment ... --cluster slurm --workers 32
#
# If it is requeued or submitted again, it continues where it stopped: so leave out --overwrite.
#SBATCH --job-name=volproc-driver
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=7-00:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu
: "${1:?usage: sbatch driver.sbatch COMMAND [ARGUMENT...]}"

# Workers would inherit this job's resources through these.
unset SLURM_CPUS_PER_TASK SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU
# With exec, the SIGTERM of scancel or of the time limit reaches the driver, which cancels its jobs.
exec "$@"
