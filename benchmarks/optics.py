"""The accuracy of the estimated flat field, and of the fitted lens, on 2 x 2 generated tiles."""

import contextlib
from pathlib import Path

import numpy as np

import volproc as vp
from tests.tiles import as_staged, computed, distorted, field_error, rms, seam_error, shaded

SEEDS = range(10)
SPECIMENS = {"dense": "texture", "sparse": "nuclei"}
FIELDS = {
    "no shading": {"falloff": 0},
    "13% darker corners": {},
    "40% darker corners, off centre": {"falloff": 0.4, "off_centre": 0.3},
    "13% darker corners, gains differ by 20%": {"gains": 0.2},
    "30% darker corners, off centre, gains differ by 10%": {"falloff": 0.3, "off_centre": 0.3, "gains": 0.1},
}


def lens_error(seed: int, kind: str) -> float:
    arrays, truth = distorted(seed, kind=kind)
    layout = computed(vp.register(as_staged(arrays, truth), "layout.json"), overwrite=True)
    return rms(seam_error(truth, layout.place))


def main(scratch: Path) -> None:
    with contextlib.chdir(scratch):
        for specimen, kind in SPECIMENS.items():
            for field, options in FIELDS.items():
                errors = [field_error(*shaded(seed, kind, **options)) for seed in SEEDS]
                print(f"{specimen}, {field}: mean error {np.mean(errors):.1%}, at worst {max(errors):.1%}")
            seams = [lens_error(seed, kind) for seed in SEEDS]
            print(f"{specimen}, 1% barrel: seam error {min(seams):.3f} to {max(seams):.3f} voxels rms")
