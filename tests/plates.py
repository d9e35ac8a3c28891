"""Small plates and folders of images with a known number of nuclei."""

import numpy as np
import tifffile
import zarr
from scipy import ndimage

THRESHOLD = 500
FIELDS = ["B/03/0", "B/03/1", "B/04/0", "C/03/0"]


def nuclei(count, shape=(32, 48), seed=0, brightness=1000):
    """Noise, with `count` bright squares that do not touch."""
    image = np.random.default_rng(seed).normal(100, 10, shape)
    for number in range(count):
        y, x = divmod(number, shape[-1] // 8)
        image[..., 8 * y + 2 : 8 * y + 6, 8 * x + 2 : 8 * x + 6] += brightness
    return image.astype(np.uint16)


def labels_of(image, threshold=THRESHOLD):
    return ndimage.label(image > threshold)[0]


def write_tiffs(folder, counts):
    """Write a TIFF for each name in `counts`, and return the images by name."""
    folder.mkdir(exist_ok=True)
    images = {name: nuclei(count, seed=count) for name, count in counts.items()}
    for name, image in images.items():
        tifffile.imwrite(folder / f"{name}.tif", image)
    return images


def write_plate(path, images, levels=1):
    """Write an OME-Zarr 0.4 plate with zarr-python. `images` has the two channels of each field."""
    root = zarr.open_group(path, mode="w", zarr_format=2)
    wells = {}
    for name, image in images.items():
        well, _, field = name.rpartition("/")
        wells.setdefault(well, []).append({"path": field})
        group = root.require_group(name)
        datasets = []
        for level in range(levels):
            step = 2**level
            group.create_array(str(level), data=image[:, ::step, ::step], chunks=(1, *image.shape[1:]))
            scale = {"type": "scale", "scale": [1, 0.5 * step, 0.5 * step]}
            datasets.append({"path": str(level), "coordinateTransformations": [scale]})
        axes = [{"name": "c", "type": "channel"}]
        axes += [{"name": axis, "type": "space", "unit": "micrometer"} for axis in "yx"]
        group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": datasets}]
        window = {"min": 0, "max": 65535, "start": 0, "end": 2000}
        channels = [{"label": label, "color": "FFFFFF", "window": window} for label in ("DAPI", "GFP")]
        group.attrs["omero"] = {"channels": channels}
    rows = sorted({well.split("/")[0] for well in wells})
    columns = sorted({well.split("/")[1] for well in wells})
    listed = []
    for well, fields in wells.items():
        root[well].attrs["well"] = {"images": fields, "version": "0.4"}
        row, column = well.split("/")
        listed.append({"path": well, "rowIndex": rows.index(row), "columnIndex": columns.index(column)})
    root.attrs["plate"] = {
        "name": "screen",
        "rows": [{"name": row} for row in rows],
        "columns": [{"name": column} for column in columns],
        "wells": listed,
        "version": "0.4",
    }


def small_plate(path, levels=1):
    """Write four fields with 1 to 4 nuclei, one of them of another shape, and return them by name."""
    images = {}
    for count, name in enumerate(FIELDS, 1):
        dapi = nuclei(count, (40, 32) if count == 3 else (32, 48), seed=count)
        images[name] = np.stack([dapi, np.full_like(dapi, count)])
    write_plate(path, images, levels)
    return images
