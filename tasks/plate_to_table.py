"""From a plate to one table of nuclei, and a summary of each well.

    python tasks/plate_to_table.py screen.ome.zarr results --channel DAPI --diameter 20
    python tasks/plate_to_table.py images results --pattern "_{well}_s{field}_w{c}" --diameter 20

All fields share one threshold, so an empty well has no nuclei, and the counts of wells can be compared.
Stop it at any time, and the same command continues.
"""

import argparse
import sys
from pathlib import Path

import volproc as vp


def graph(given):
    """The lazy table. Nothing is computed until `vp.run`."""
    plate = vp.open_images(given.plate, pattern=given.pattern)
    channel = int(given.channel) if given.channel.isdecimal() else given.channel
    if given.cellpose:
        model = vp.Cellpose(given.cellpose, diameter=given.diameter)
    else:
        model = vp.Watershed(diameter=given.diameter)
    nuclei = vp.segment(vp.open_images(plate, channel=channel), given.out / "nuclei.ome.zarr", model=model)
    return vp.measure(nuclei, given.out / "nuclei.parquet", intensity=plate), plate


def by_well(nuclei, plate):
    """The number of nuclei in each well, and their median size. A well without any has a row too."""
    wells = dict.fromkeys("".join(name.split("/")[:2]) for name in plate)
    summary = nuclei.groupby("well").agg(nuclei=("label", "size"), median_volume=("volume", "median"))
    return summary.reindex(wells).fillna({"nuclei": 0}).astype({"nuclei": int})


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plate", help="an OME-Zarr plate, or a folder of files that are named by well")
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("--pattern", help="where the names of the files have the well, field and channel")
    parser.add_argument("--channel", default="0", help="the one that shows the nuclei, by index or name")
    parser.add_argument("--diameter", type=float, required=True, help="of a nucleus, in voxels along x")
    parser.add_argument("--cellpose", metavar="MODEL", help="a Cellpose model's name or file")
    parser.add_argument("--workers", type=int, help="by default, one for each core and GPU")
    given = parser.parse_args(argv)

    table, plate = graph(given)
    if any(name.count("/") != 2 for name in plate):
        raise vp.InputError(f"{given.plate} is no plate; give a --pattern with {{well}}")
    vp.run(table, workers=given.workers)
    wells = by_well(table.read(), plate)
    wells.to_csv(given.out / "wells.csv")
    print(
        f"{wells['nuclei'].sum():,} nuclei in {len(wells):,} wells; see {table.path} and wells.csv beside it"
    )


if __name__ == "__main__":
    try:
        main()
    except vp.VolprocError as error:
        print(f"plate_to_table: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, vp.RunFailed) else 2)
