#!/bin/bash
# Join a run with an array of workers. Start the run with --cluster external, before or after.
#
#   export VOLPROC_DB=$(cat ~/volproc-db/url)
#   sbatch --array=1-32 scripts/cluster/workers.sbatch cells.ome.zarr
#   sbatch --array=1-8 --gres=gpu:1 scripts/cluster/workers.sbatch cells.ome.zarr --needs gpu
#
# Submit from a shell in which `volproc` is the driver's.
#SBATCH --job-name=volproc-worker
#SBATCH --array=1-4
#SBATCH --cpus-per-task=1
#SBATCH --mem=4G
#SBATCH --time=1-00:00:00
#SBATCH --requeue
set -eu
: "${1:?usage: sbatch workers.sbatch OUT [--needs gpu]}"
exec volproc worker "$@"
