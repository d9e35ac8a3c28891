"""The segmentation of cellpose_two_channels.py, as Slurm jobs with a MongoDB ledger.

    python tasks/cellpose_on_slurm.py membranes.ome.zarr nuclei.ome.zarr cells.ome.zarr --diameter 30 \\
        --db mongodb://head-node/volproc --gpu-jobs 8 --gpu-partition gpu

Only the workers and the database differ, so it keeps the blocks that the other script finished.
"""

from cellpose_two_channels import arguments, exit_on_error, segmentation

import volproc as vp


def main():
    parser = arguments(__doc__)
    parser.add_argument("--db", help="a MongoDB that all nodes can reach; by default, VOLPROC_DB")
    parser.add_argument(
        "--gpu-jobs", type=int, default=4, help="for the network; with 0, the CPU jobs run it"
    )
    parser.add_argument("--cpu-jobs", type=int, default=4, help="that follow the flows, and do the rest")
    parser.add_argument("--gpu-partition")
    parser.add_argument("--cpu-partition")
    parser.add_argument("--cpus", type=int, default=2, help="for each job")
    parser.add_argument("--memory", default="32G", help="for each job; vp.preview measures what it needs")
    parser.add_argument("--time", default="4h", help="for each job; one that runs out is replaced")
    parser.add_argument("--host", help="this machine's address, as the nodes dial it")
    given = parser.parse_args()

    each = {"cpus": given.cpus, "memory": given.memory, "time": given.time}
    workers = {"cpu": vp.Slurm(given.cpu_jobs, partition=given.cpu_partition, **each)}
    if given.gpu_jobs:
        workers["gpu"] = vp.Slurm(given.gpu_jobs, gpus=1, partition=given.gpu_partition, **each)
    # With gpu=True, a job whose GPU does not work fails, and does not crawl along on its cores.
    cells = segmentation(given, gpu=given.gpu_jobs > 0)
    vp.run(cells, workers=workers, db=given.db, host=given.host, on_change=given.on_change)


if __name__ == "__main__":
    exit_on_error(main)
