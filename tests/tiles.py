"""Seeded overlapping tiles with known truth, in 2D or 3D. Units are voxels.

Voxel p of a tile shows the specimen at `position + p + warp(p)`. Every tile is sampled the same
way (cubic spline, off the grid) and gets its own gain and noise afterwards.
"""

import io
import itertools
import json
from pathlib import Path

import numpy as np
import zarr
from PIL import Image
from scipy import ndimage

import volproc as vp


def specimen(kind, shape, rng):
    """Return a band-limited "texture", or sparse "nuclei", with values of about 0..1."""
    ndim = len(shape)
    grain = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), 1.5)
    grain /= grain.std()
    if kind == "texture":
        return np.clip(0.5 + 0.15 * grain, 0, None)
    volume = np.zeros(shape, np.float32)
    for centre in rng.uniform(0, shape, (int(np.prod(shape)) // 20**ndim, ndim)):
        radii = rng.uniform(4, 8, ndim)
        box = tuple(
            slice(max(int(c) - 9, 0), min(int(c) + 10, n)) for c, n in zip(centre, shape, strict=True)
        )
        inside = sum(((g - c) / r) ** 2 for g, c, r in zip(np.ogrid[box], centre, radii, strict=True)) < 1
        volume[box][inside] = rng.uniform(0.4, 1)
    return ndimage.gaussian_filter(volume * np.clip(1 + 0.25 * grain, 0, None), (1.5, 1, 1)[-ndim:])


def to_world(tile, points):
    """Return the true specimen coordinates of (n, ndim) points of a tile."""
    world = points + tile["position"]
    for axis, amplitude, phase, *wavevector in tile["warp"]:
        world[:, axis] += amplitude * np.sin(points @ wavevector + phase)
    if "lens" in tile:
        strength, centre = tile["lens"]
        radial = (points[:, -2:] - centre) / np.linalg.norm(centre)
        world[:, -2:] += strength * radial * np.square(radial).sum(1, keepdims=True)
    return world


def write_ome_zarr(path, data, translation):
    """Write one level of OME-Zarr 0.4, with voxels of a micrometer."""
    group = zarr.open_group(path, mode="w", zarr_format=2)
    keys = {"name": "v2", "separator": "/"}
    group.create_array("0", data=data, chunks=(64, 128, 128)[-data.ndim :], chunk_key_encoding=keys)
    scale = {"type": "scale", "scale": [1.0] * data.ndim}
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"[-data.ndim :]]
    transforms = [scale, {"type": "translation", "translation": translation}]
    datasets = [{"path": "0", "coordinateTransformations": transforms}]
    group.attrs["multiscales"] = [{"version": "0.4", "name": path.stem, "axes": axes, "datasets": datasets}]


def simulate(
    seed=0,
    kind="nuclei",
    grid=(2, 3),
    shape=(64, 256, 256),
    overlap=0.19,
    stage_error=8.0,
    warp=0.0,
    photons=200.0,
    empty="none",
):
    """Return the tiles row by row, their truth, and the specimen, whose first voxel is at `-truth["pad"]`.

    `empty` blanks the first "overlap" or the first "tile".
    """
    scene_rng, pose_rng, warp_rng, noise_rng = np.random.default_rng(seed).spawn(4)
    ndim, step = len(shape), np.round(np.multiply(shape, 1 - overlap))
    pad = int(stage_error + warp) + 4
    extent = step * (0, grid[0] - 1, grid[1] - 1)[-ndim:] + shape + 2 * pad
    volume = specimen(kind, tuple(extent.astype(int)), scene_rng)
    if empty != "none":
        start = int(step[-1]) if empty == "overlap" else 0
        volume[..., : shape[-2] + 2 * pad, start : shape[-1] + 2 * pad] = 0
    spline = ndimage.spline_filter(volume, 3, np.float32)
    points = np.indices(shape, float).reshape(ndim, -1).T
    arrays, tiles = [], []
    for row, column in np.ndindex(*grid):
        nominal = step * (0, row, column)[-ndim:]
        tile = {
            "path": f"tile_X_{column:04d}_Y_{row:04d}.ome.zarr",
            "nominal": nominal.tolist(),
            "position": (nominal + pose_rng.uniform(-stage_error, stage_error, ndim)).tolist(),
            "gain": pose_rng.uniform(0.8, 1.2),
            "warp": _waves(warp, ndim, warp_rng),
        }
        light = ndimage.map_coordinates(spline, to_world(tile, points).T + pad, prefilter=False).clip(0)
        detected = noise_rng.poisson(tile["gain"] * (light * photons + 10))
        counts = detected + noise_rng.normal(100, 3, len(light))  # the camera's offset and read noise
        arrays.append(counts.round().clip(0, 65535).astype(np.uint16).reshape(shape))
        tiles.append(tile)
    truth = {"seed": seed, "shape": list(shape), "grid": list(grid), "pad": pad, "tiles": tiles}
    return arrays, truth, volume


def make_tiles(out, **options):
    """Write the tiles of `simulate(**options)` and truth.json to the folder `out`; return the truth."""
    arrays, truth, _ = simulate(**options)
    for data, tile in zip(arrays, truth["tiles"], strict=True):
        write_ome_zarr(Path(out, tile["path"]), data, tile["nominal"])
    Path(out, "truth.json").write_text(json.dumps(truth, indent=1))
    return truth


def through_a_lens(scene, seed=0, grid=(2, 2), shape=(600, 800), overlap=0.15, stage_error=20, corner=6):
    """Return RGB tiles (cyx) of a (3, y, x) scene of 0..255, which is mirrored to size, and their truth.

    They have vignetting, noise, JPEG blocks, and a radial distortion of `corner` pixels in the corners.
    """
    rng = np.random.default_rng(seed)
    points, centre = np.indices(shape, float).reshape(2, -1).T, (np.subtract(shape, 1) / 2).tolist()
    shading = 1 - 0.35 * np.square((points - centre) / np.linalg.norm(centre)).sum(1)
    splines = [ndimage.spline_filter(plane, 3, np.float32) for plane in scene]
    arrays, tiles = [], []
    for cell in np.ndindex(*grid):
        nominal = np.round(np.multiply(shape, 1 - overlap)) * cell
        position = (nominal + rng.uniform(-stage_error, stage_error, 2)).tolist()
        tile = {"nominal": nominal.tolist(), "position": position, "warp": [], "lens": [corner, centre]}
        at = to_world(tile, points).T + stage_error + abs(corner)
        light = np.stack([ndimage.map_coordinates(s, at, prefilter=False, mode="mirror") for s in splines], 1)
        light = light * shading[:, None] * rng.uniform(0.85, 1) + rng.normal(0, 3, light.shape)
        saved = io.BytesIO()
        Image.fromarray(light.clip(0, 255).astype(np.uint8).reshape(*shape, 3)).save(
            saved, "JPEG", quality=80
        )
        arrays.append(np.moveaxis(np.asarray(Image.open(saved)), -1, 0))
        tiles.append(tile)
    return arrays, {"shape": list(shape), "tiles": tiles}


def shaded(
    seed=0,
    kind="texture",
    grid=(2, 2),
    shape=(128, 160),
    overlap=0.1,
    falloff=0.13,
    gains=0.0,
    off_centre=0.0,
):
    """Return tiles at whole voxels with vignetting and an offset of 100, their corners, and the true field.

    The field falls by `falloff` towards the corners, and the tiles' gains differ by up to `gains`.
    """
    rng = np.random.default_rng(seed)
    step = np.round(np.multiply(shape[-2:], 1 - overlap)).astype(int)
    corners = [(0, *(step * cell))[-len(shape) :] for cell in np.ndindex(*grid)]
    scene = specimen(kind, tuple(np.add(corners[-1], shape)), rng)
    centre = (np.array(shape[-2:]) - 1) / 2
    radial = (np.indices(shape[-2:]).T - centre * (1 + off_centre * rng.uniform(-1, 1, 2))).T
    field = 1 - falloff * np.square(radial).sum(0) / np.square(centre).sum()
    field /= field.mean()
    arrays = []
    for corner in corners:
        light = scene[tuple(map(slice, corner, np.add(corner, shape)))] * 1000 + 10
        detected = rng.poisson(light * field * rng.uniform(1 - gains, 1 + gains))
        arrays.append((detected + rng.normal(100, 3, shape)).round().astype(np.uint16))
    return arrays, corners, field


def placed(arrays, corners, **options):
    return vp.open_tiles(
        [vp.open(a, translation=at, **options) for a, at in zip(arrays, corners, strict=True)]
    )


def field_error(arrays, corners, field, channel=()):
    """Return the mean error of the field that the first tile was divided by, where no other tile reaches."""
    tiles = placed(
        [array.astype("float32") for array in arrays], corners, axes="cyx" if channel != () else None
    )
    fused = computed(vp.fuse(tiles, "fused.zarr", flat="auto", dark=100), overwrite=True).read()
    alone = (..., *map(slice, np.max(corners, 0)[-2:].clip(max=np.multiply(field.shape, 0.85).astype(int))))
    light = arrays[0][channel][alone] - 100.0
    is_lit = light != 0
    applied = light[is_lit] / fused[channel][alone][is_lit]
    return np.abs(applied / np.broadcast_to(field[alone], light.shape)[is_lit] - 1).mean()


def distorted(seed=0, grid=(2, 2), shape=(256, 256), overlap=0.1, barrel=0.01, kind="texture"):
    """Return noisy tiles whose corners a lens has moved by the fraction `barrel`, and their truth."""
    rng = np.random.default_rng(seed)
    ndim, step, pad = len(shape), np.round(np.multiply(shape, 1 - overlap)), 24
    extent = step * (0, grid[0] - 1, grid[1] - 1)[-ndim:] + shape + 2 * pad
    spline = ndimage.spline_filter(specimen(kind, tuple(extent.astype(int)), rng), 3, np.float32)
    points, centre = np.indices(shape, float).reshape(ndim, -1).T, (np.subtract(shape[-2:], 1) / 2).tolist()
    arrays, tiles = [], []
    for cell in np.ndindex(*grid):
        nominal = step * (0, *cell)[-ndim:]
        lens = [barrel * np.linalg.norm(centre), centre]
        tile = {
            "nominal": nominal.tolist(),
            "position": nominal + rng.uniform(-3, 3, ndim),
            "warp": [],
            "lens": lens,
        }
        light = ndimage.map_coordinates(spline, to_world(tile, points).T + pad, prefilter=False).clip(0)
        arrays.append((rng.poisson(light * 200 + 10) + 100).astype(np.uint16).reshape(shape))
        tiles.append(tile)
    return arrays, {"shape": list(shape), "tiles": tiles}


def position_error(truth, found):
    """Return each tile's distance from its true position, once the common shift is taken off."""
    error = found - np.array([tile["position"] for tile in truth["tiles"]])
    return np.linalg.norm(error - error.mean(0), axis=1)


def seam_error(truth, place):
    """Return how far apart `place(tile index, points)` puts two tiles' views of the same specimen points."""
    shape = truth["shape"]
    points = np.mgrid[tuple(slice(1, n, 4) for n in shape)].reshape(len(shape), -1).T.astype(float)
    errors = []
    for (i, a), (j, b) in itertools.combinations(enumerate(truth["tiles"]), 2):
        half = np.divide(shape, 2)
        from_centre_of_b = points + a["position"] - b["position"] - half
        near = points[(np.abs(from_centre_of_b) < half + 30).all(1)]
        world = to_world(a, near)
        other = world - b["position"]
        for _ in range(6):  # invert the warp by fixed point
            other += world - to_world(b, other)
        both = ((other >= 0) & (other <= np.subtract(shape, 1))).all(1)
        errors.append(np.linalg.norm(place(i, near[both]) - place(j, other[both]), axis=1))
    return np.concatenate(errors)


def rms(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def _waves(peak, ndim, rng):
    """Return three plane waves for each axis, 150 to 400 voxels long, that sum to at most `peak`."""
    waves = []
    if not peak:
        return waves
    for axis in [*range(ndim)] * 3:
        k = rng.standard_normal(ndim)
        k *= 2 * np.pi / rng.uniform(150, 400) / np.linalg.norm(k)
        waves.append([axis, peak / 3, rng.uniform(0, 2 * np.pi), *k.tolist()])
    return waves


def as_staged(arrays, truth, **opening):
    """Return tiles in memory, at their stage positions."""
    placed = zip(arrays, truth["tiles"], strict=True)
    return vp.open_tiles([vp.open(data, translation=tile["nominal"], **opening) for data, tile in placed])


def cut(image, corners, shape, **opening):
    """Return exact copies of `shape` from each corner of `image`, with that corner as their translation."""
    boxes = [(..., *map(slice, corner, np.add(corner, shape))) for corner in corners]
    return [vp.open(image[box], translation=at, **opening) for box, at in zip(boxes, corners, strict=True)]


def computed(result, **options):
    """Run `result` in this process, and return it."""
    vp.run(result, **{"workers": 0, "progress": False} | options)
    return result
