"""Running Cellpose in two steps, and comparing it with Cellpose on the whole volume."""

import numpy as np

import volproc as vp
from tests import networks
from tests.runs import QUIET
from volproc.algorithms.labels import renumber
from volproc.algorithms.segmentation.seams import seam_score
from volproc.ops.segment.models.cellpose.installed import cellpose_models


def whole_volume(weights, image, ndim=None, gpu=False, **options):
    """The labels and flows of `CellposeModel.eval`, for a scaled image whose channels are first."""
    ndim = ndim or image.ndim
    image = np.moveaxis(image.reshape(-1, *image.shape[-ndim:]), 0, -1)
    building = {"use_bfloat16": gpu} if networks.installed() == 4 else {"mkldnn": False}
    if networks.installed() == 3 and image.shape[-1] == 1:
        image = np.concatenate([image, 0 * image], axis=-1)
    if ndim == 3:
        options |= {"z_axis": 0, "do_3D": "stitch_threshold" not in options}
    model = cellpose_models().CellposeModel(pretrained_model=str(weights), gpu=gpu, **building)
    # Cellpose 3 drops the wrong objects if its check of flows has left gaps in the ids, so that is done here.
    labels, (_, flows, cellprob), _ = model.eval(
        image, channel_axis=ndim, normalize={"normalize": False, "norm3D": False}, min_size=-1, **options
    )
    return renumber(labels, min_size=15)[0], np.concatenate([flows, cellprob[None]])


def assert_like_cellpose(found, expected):
    """No object is split, merged, lost or invented, and at most 0.1% of the foreground differs."""
    assert seam_score(expected, found, found.shape).wrong == 0
    pairs, overlaps = np.unique(np.stack([found.ravel(), expected.ravel()]), axis=1, return_counts=True)
    partner = np.zeros(found.max() + 1, int)
    ids, partners = pairs[:, np.argsort(overlaps)]
    partner[ids] = partners
    assert np.count_nonzero(partner[found] != expected) <= 0.001 * np.count_nonzero(expected)


def segmented(source, out, model, run=(), **options):
    """Run `vp.segment`, and return its labels. `run` has more arguments for `vp.run`."""
    cells = vp.segment(source, out, model=model, **options)
    vp.run(cells, **QUIET | dict(run))
    return cells.read()


def ideal_flows(labels, noise=0, seed=0):
    """Flows that lead to the centre of each object, with smooth noise."""
    from scipy import ndimage

    ids = np.arange(labels.max() + 1)
    voxels = np.indices(labels.shape)
    sizes = np.maximum(np.bincount(labels.ravel(), minlength=len(ids)), 1)
    centres = np.array([np.bincount(labels.ravel(), axis.ravel(), len(ids)) / sizes for axis in voxels])
    to_centre = centres[:, labels] - voxels
    directions = 5 * to_centre / np.sqrt((to_centre**2).sum(axis=0) + 2) * (labels > 0)
    flows = np.concatenate([directions, np.where(labels > 0, 4.0, -4.0)[None]])
    if noise:
        ripples = np.random.default_rng(seed).normal(size=flows.shape)
        ripples = ndimage.gaussian_filter(ripples, (0, *[1.5] * labels.ndim))
        flows += noise * ripples / ripples.std()
    return flows.astype(np.float32)
