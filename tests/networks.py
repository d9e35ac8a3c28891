"""Cellpose networks for tests, which download nothing. `python -m tests.networks` prints the trained one."""

import fcntl
import hashlib
import importlib.metadata
from pathlib import Path

import numpy as np

DIAMETER, PATCH, BATCH, STEPS = 18.0, 32, 8, 300
CACHE = Path(__file__).parents[1] / ".cache"


def installed():
    """Cellpose's major version, or None."""
    try:
        return int(importlib.metadata.version("cellpose").split(".")[0])
    except importlib.metadata.PackageNotFoundError:
        return None


def trained():
    """The path of Cellpose 3 weights for generated cells about 18 voxels wide. It trains them once."""
    recipe = hashlib.sha256(repr((DIAMETER, PATCH, BATCH, STEPS)).encode()).hexdigest()[:8]
    path = CACHE / f"cellpose3-{recipe}"
    CACHE.mkdir(exist_ok=True)
    with open(CACHE / "training.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _train(draft := path.with_suffix(".draft"))
            draft.replace(path)
    return path


def network_class():
    if installed() == 4:
        from cellpose.vit import CPSAM

        shrink()
        return CPSAM
    from cellpose.resnet_torch import CPnet

    return CPnet


def untrained(seed=0, diameter=30.0):
    """A network of the installed version with random weights."""
    import torch

    torch.manual_seed(seed)
    if installed() == 4:
        return network_class()()
    return network_class()([2, 32, 64, 128, 256], 3, sz=3, diam_mean=diameter)


def balls(shape, centres, radius=14, squash=1):
    """Labels of separate balls, `squash` times thinner along the first axis."""
    labels = np.zeros(shape, np.uint16)
    at = np.moveaxis(np.indices(shape), 0, -1)
    for label, centre in enumerate(centres, 1):
        offset = (at - centre) * (squash, *[1] * (len(shape) - 1))
        labels[(offset**2).sum(axis=-1) <= radius**2] = label
    return labels


def shrink():
    """Make Cellpose 4 build a tiny transformer, in this process, in place of one of a gigabyte."""
    from types import SimpleNamespace

    from segment_anything import sam_model_registry
    from segment_anything.modeling import ImageEncoderViT

    sam_model_registry["vit_l"] = lambda _: SimpleNamespace(
        image_encoder=ImageEncoderViT(embed_dim=8, depth=1, num_heads=1, out_chans=8)
    )


def uphill(_, batch):
    """Stands for a network's `forward`: bright voxels are cell, and flow uphill. It suits separate balls."""
    import cv2
    import torch

    outputs = []
    for plane in batch[:, 0].float().cpu().numpy():
        slope = np.array(np.gradient(cv2.GaussianBlur(plane, (0, 0), 6)))
        outputs.append([*(5 * slope / (np.hypot(*slope) + 1e-4)), 10 * (plane - 0.5)])
    return torch.tensor(np.array(outputs, np.float32)), torch.ones(len(batch), 256)


def climbing(_, batch):
    """Stands for a network's `forward` on images from `hills`, whose cells may touch.

    As with a real network, its result depends on all of a tile, on the place in it, and on each channel.
    """
    import cv2
    import torch

    tiles = batch.float().cpu().numpy()
    height, width = tiles.shape[2:]
    ramp = np.add.outer(np.linspace(-0.3, 0.3, height), np.linspace(-0.2, 0.2, width)).astype(np.float32)
    outputs = np.empty((len(tiles), 3, height, width), np.float32)
    for tile, output in zip(tiles, outputs, strict=True):
        plane = tile[0] + 0.2 * tile[1:].sum(axis=0)
        slope = np.array(np.gradient(cv2.GaussianBlur(plane, (0, 0), 2)))
        output[:2] = 5 * slope / np.sqrt((slope**2).sum(axis=0) + 0.001)
        output[2] = 5 * np.tanh(12 * (plane - 0.12)) + ramp - plane.mean()
    return torch.from_numpy(outputs), torch.ones(len(batch), 256)


def hills(shape, diameter=18, keep=1, seed=0):
    """An image of generated cells, each of which is brightest in its middle, scaled for a network."""
    from scipy import ndimage

    from volproc.algorithms.segmentation.cells import cells

    labels = cells(shape, diameter, keep, seed)
    is_inner = (labels > 0) & (ndimage.maximum_filter(labels, 3) == ndimage.minimum_filter(labels, 3))
    heights = (labels > 0) * 0.15 + ndimage.distance_transform_edt(is_inner) * 2 / diameter
    noise = np.random.default_rng(seed).normal(0, 0.01, shape)
    return (heights + noise).astype(np.float32)


def _examples():
    """Planes of (image, foreground, flow y, flow x), from a dense and a sparse volume."""
    from cellpose import dynamics

    from volproc.algorithms.segmentation.cells import cells, render

    planes = []
    for seed, keep in enumerate([1.0, 0.4]):
        labels = cells((48, 128, 128), DIAMETER, keep, seed)
        image = (render(labels, seed=seed) - 20.0) / 180
        for z in range(0, 48, 3):
            plane = np.unique(labels[z], return_inverse=True)[1].reshape(128, 128)
            flows = dynamics.masks_to_flows(plane)
            planes.append([image[z], plane > 0, *(flows[0] if isinstance(flows, tuple) else flows)])
    return np.array(planes, np.float32)


def _train(path):
    import torch
    from cellpose import train

    rng, planes, net = np.random.default_rng(0), _examples(), untrained(diameter=DIAMETER)
    net.to(memory_format=torch.channels_last)  # quicker on a CPU
    optimiser = torch.optim.AdamW(net.parameters(), 3e-3, weight_decay=1e-5)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda i: min(1, (i + 1) / 10) * (1 - i / STEPS))
    for _ in range(STEPS):
        picks = rng.integers([len(planes), 129 - PATCH, 129 - PATCH], size=(BATCH, 3))
        batch = np.array([planes[k, :, y : y + PATCH, x : x + PATCH] for k, y, x in picks])
        image = np.zeros((BATCH, 2, PATCH, PATCH), np.float32)
        gain, shift = rng.uniform([0.8, -0.1], [1.3, 0.2], (BATCH, 1, 1, 2)).transpose(3, 0, 1, 2)
        image[:, 0] = batch[:, 0] * gain + shift
        loss = train._loss_fn_seg(batch[:, 1:], net(torch.from_numpy(image))[0], torch.device("cpu"))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    net.save_model(path)


if __name__ == "__main__":
    print(trained())
