"""Small files in the formats of microscopes. Each writer takes tiles with the axes tczyx.

Voxels are 2 x 0.5 x 0.5 micrometers, and `corners` are the tiles' (y, x) in voxels.
"""

import json
import struct
import zlib
from xml.etree.ElementTree import Element, SubElement, tostring

import h5py
import numpy as np
import pytest
import tifffile

from tests.stores import write_json, write_n5, write_zarr

VOXEL_SIZE = (2.0, 0.5, 0.5)
NAMES = ("DAPI", "GFP", "RFP")


def bright(*shape, seed=0):
    """Return random uint16 voxels, half of which are too bright for int16."""
    return np.random.default_rng(seed).integers(1, 2**16, shape, np.uint16)


def write_czi(path, tiles, corners=((0, 0),), scenes=None, compression=None):
    czi = pytest.importorskip("pylibCZIrw.czi")
    with czi.create_czi(str(path), compression_options=compression) as file:
        for number, (tile, (y, x)) in enumerate(zip(tiles, corners, strict=True)):
            for t, c, z in np.ndindex(tile.shape[:3]):
                plane = np.ascontiguousarray(np.atleast_3d(tile[t, c, z]))
                scene = scenes[number] if scenes else 0
                file.write(plane, location=(int(x), int(y)), plane={"T": t, "C": c, "Z": z}, scene=scene)
        names = dict(enumerate(NAMES[: tiles[0].shape[1]]))
        file.write_metadata(channel_names=names, scale_x=5e-7, scale_y=5e-7, scale_z=2e-6)
    return path


def write_nd2(path, tiles, corners=((0, 0),), camera=(1, 0, 0, 1), frames=None, compressed=False):
    """Time is the outer loop. The stage is turned by the matrix `camera`, and `frames` stops the scan."""
    times, channels, depth, height, width = tiles[0].shape
    stage = np.reshape(camera, (2, 2)) @ (np.array(corners)[:, ::-1].T * 0.5)
    points = {f"i{n:010}": {"dPosX": float(x), "dPosY": float(y)} for n, (x, y) in enumerate(stage.T)}
    loops = [
        (1, {"uiCount": times, "dStart": 0.0, "dPeriod": 1500.0, "dDuration": 0.0}),
        (2, {"uiCount": len(tiles), "Points": points}),
        (4, {"uiCount": depth, "dZStep": 2.0}),
    ]
    experiment = None
    for kind, parameters in reversed(loops):
        inner = {"ppNextLevelEx": {"i0000000000": experiment}} if experiment else {}
        experiment = {"eType": kind, "uLoopPars": parameters, **inner}
    order = list(np.ndindex(times, len(tiles), depth))[:frames]
    attributes = {
        "uiWidth": width,
        "uiWidthBytes": 2 * width * channels,
        "uiHeight": height,
        "uiComp": channels,
    }
    attributes |= {
        "uiBpcInMemory": 16,
        "uiBpcSignificant": 16,
        "uiSequenceCount": len(order),
        "ePixelType": 1,
    }
    attributes |= {"eCompression": 0 if compressed else 2, "dCompressionParam": 0.0}
    plane = {"uiCompCount": 1, "uiColor": 255, "pFluorescentProbe": {"m_sName": "dye"}}
    planes = {f"a{c}": plane | {"sDescription": NAMES[c]} for c in range(channels)}
    picture = {"dCalibration": 0.5, "bCalibrated": True, "dAspect": 1.0}
    picture |= {f"dStgLgCT{at}": float(value) for at, value in zip((11, 12, 21, 22), camera, strict=True)}
    picture["sPicturePlanes"] = {"uiCount": channels, "sPlaneNew": planes}

    places = {}
    with open(path, "wb") as file:

        def write_chunk(name, data, name_length=4072):
            places[name] = struct.pack("<QQ", file.tell(), len(data))
            file.write(
                struct.pack("<IIQ", 0xABECEDA, name_length, len(data)) + name.ljust(name_length, b"\0") + data
            )

        write_chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"), 32)
        places.clear()
        write_chunk(b"ImageAttributesLV!", _nikon_xml({"SLxImageAttributes": attributes}))
        write_chunk(b"ImageMetadataLV!", _nikon_xml({"SLxExperiment": experiment}))
        write_chunk(b"ImageMetadataSeqLV|0!", _nikon_xml({"SLxPictureMetadata": picture}))
        for number, (t, tile, z) in enumerate(order):
            pixels = np.moveaxis(tiles[tile][t, :, z], 0, -1).tobytes()
            write_chunk(
                b"ImageDataSeq|%d!" % number, bytes(8) + (zlib.compress(pixels) if compressed else pixels)
            )
        listing = b"".join(name + place for name, place in places.items())
        ending = b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", file.tell())
        write_chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", listing + ending, 32)
    return path


def _nikon_xml(values):
    types = {bool: "bool", int: "lx_uint32", float: "double", str: "CLxStringW"}

    def fill(parent, values):
        for key, value in values.items():
            if isinstance(value, dict):
                fill(SubElement(parent, key, runtype="CLxListVariant"), value)
            else:
                text = str(value).lower() if isinstance(value, bool) else str(value)
                SubElement(parent, key, runtype=types[type(value)], value=text)
        return parent

    return b'<?xml version="1.0"?>' + tostring(fill(Element("variant"), values))


def write_lif(path, images, order="tmzcyx", corners=None, flags="", colours=False):
    """`images` has the tiles of each image by its name. They are stored with their axes in `order`.

    An axis w in `order` is the time axis under the name of a wavelength. `flags` go into the tile scan.
    """
    elements, blocks = [], []
    for number, (name, tiles) in enumerate(images.items()):
        stored = np.ascontiguousarray(
            np.stack(tiles).transpose(["mtczyx".index(a) for a in order.replace("w", "t")])
        )
        strides = dict(zip(order, stored.strides, strict=True))
        tags = (3, 2, 1) if colours else (0, 0, 0)
        channels = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="{tags[c]}" Resolution="{8 * stored.itemsize}" '
            f'NameOfMeasuredQuantity="" Min="0" Max="1" Unit="" LUTName="Green" IsLUTInverted="0" '
            f'BitInc="0" BytesInc="{c * strides["c"]}"><ChannelProperty><Key>DyeName</Key>'
            f"<Value>Leica/{NAMES[c]}</Value></ChannelProperty></ChannelDescription>"
            for c in range(tiles[0].shape[1])
        )
        kinds = {"x": (1, 5e-7), "y": (2, 5e-7), "z": (3, -2e-6), "t": (4, 1.5), "w": (5, 1e-8), "m": (10, 0)}
        dimensions = "".join(
            f'<DimensionDescription DimID="{kinds[axis][0]}" NumberOfElements="{length}" Origin="0" '
            f'BitInc="0" Length="{kinds[axis][1] * (length - 1)}" Unit="{"s" if axis == "t" else "m"}" '
            f'BytesInc="{strides[axis]}"/>'
            for axis, length in zip(order, stored.shape, strict=True)
            if axis != "c" and length > 1
        )
        places = "".join(f'<Tile PosX="{x * 5e-7}" PosY="{y * 5e-7}"/>' for y, x in corners or ())
        scan = f'<Attachment Name="TileScanInfo" {flags}>{places}</Attachment>' if len(tiles) > 1 else ""
        elements.append(
            f'<Element Name="{name}"><Data><Image>{scan}<ImageDescription><Channels>{channels}</Channels>'
            f"<Dimensions>{dimensions}</Dimensions></ImageDescription></Image></Data>"
            f'<Memory Size="{stored.nbytes}" MemoryBlockID="MemBlock_{number}"/></Element>'
        )
        blocks.append(stored)
    xml = f'<Element Name="project"><Data/><Children>{"".join(elements)}</Children></Element>'
    xml = f'<LMSDataContainerHeader Version="2">{xml}</LMSDataContainerHeader>'
    with open(path, "wb") as file:
        file.write(struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le"))
        for number, stored in enumerate(blocks):
            name = f"MemBlock_{number}"
            file.write(struct.pack("<IIBQBI", 0x70, 14 + 2 * len(name), 0x2A, stored.nbytes, 0x2A, len(name)))
            file.write(name.encode("utf-16-le"))
            file.write(stored)
    return path


def write_imaris(path, image):
    """Write two padded levels, with the attributes as arrays of characters in the code page of Windows."""

    def state(group, **values):
        for key, value in values.items():
            group.attrs[key] = np.frombuffer(str(value).encode("cp1252"), "S1")

    with h5py.File(path, "w") as file:
        for level, voxels in enumerate((image, image[..., 1::2, 1::2])):
            for t, c in np.ndindex(image.shape[:2]):
                group = file.create_group(f"DataSet/ResolutionLevel {level}/TimePoint {t}/Channel {c}")
                group.create_dataset("Data", data=np.pad(voxels[t, c], (0, 3)), chunks=True)
                state(group, **{f"ImageSize{a}": n for a, n in zip("ZYX", voxels.shape[2:], strict=True)})
        extent = np.multiply(image.shape[2:], VOXEL_SIZE)[::-1]
        ends = {f"ExtMin{n}": 10 for n in range(3)} | {f"ExtMax{n}": 10 + extent[n] for n in range(3)}
        state(file.create_group("DataSetInfo/Image"), Unit="µm", **ends)
        state(
            file.create_group("DataSetInfo/TimeInfo"),
            TimePoint1="2020-01-01 00:00:00.000",
            TimePoint2="2020-01-01 00:00:01.500",
        )
        for c in range(image.shape[1]):
            state(file.create_group(f"DataSetInfo/Channel {c}"), Name=NAMES[c], Color="0 1 0")
    return path


def write_bdv(path, tiles, corners=((0, 0),), loader="hdf5", transform=None, sides=1):
    """Write a project with two levels. The 3 x 3 matrix `transform` applies to each view before its shift."""
    times, channels = tiles[0].shape[:2]
    container = path.with_suffix({"hdf5": ".h5", "n5": ".n5", "zarr": ".zarr"}[loader])
    setups, registrations, groups = [], [], []
    for setup, (side, c, tile) in enumerate(np.ndindex(sides, channels, len(tiles))):
        setups.append(
            f"<ViewSetup><id>{setup}</id><size>{' '.join(map(str, tiles[tile].shape[:1:-1]))}</size>"
            "<voxelSize><unit>µm</unit><size>0.5 0.5 2</size></voxelSize><attributes>"
            f"<illumination>{side}</illumination><channel>{c}</channel><tile>{tile}</tile></attributes></ViewSetup>"
        )
        shift = np.hstack(
            [np.eye(3) if transform is None else transform, [[corners[tile][1]], [corners[tile][0]], [0]]]
        )
        affines = "".join(
            f"<ViewTransform><affine>{' '.join(map(str, matrix.ravel()))}</affine></ViewTransform>"
            for matrix in (shift, np.eye(3, 4) * [1, 1, 4, 0])
        )
        for t in range(times):
            registrations.append(
                f'<ViewRegistration timepoint="{t}" setup="{setup}">{affines}</ViewRegistration>'
            )
            groups.append(f'<zgroup setup="{setup}" tp="{t}" path="tile{tile}.zarr" indicies="[{c} {t}]"/>')
            if loader != "zarr":
                _write_view(container, setup, t, tiles[tile][t, c])
    for number, tile in enumerate(tiles if loader == "zarr" else ()):
        scales = [{"type": "scale", "scale": [1, 1, 1, 2**level, 2**level]} for level in range(2)]
        datasets = [{"path": str(level), "coordinateTransformations": [scales[level]]} for level in range(2)]
        multiscale = {"axes": list("tczyx"), "datasets": datasets}
        write_json(container / f"tile{number}.zarr/.zattrs", {"multiscales": [multiscale]})
        write_json(container / f"tile{number}.zarr/.zgroup", {"zarr_format": 2})
        for level, voxels in enumerate((tile, tile[..., 1::2, 1::2])):
            write_zarr(container / f"tile{number}.zarr/{level}", voxels, zarr_format=2)
    names = "".join(f"<Channel><id>{c}</id><name>{NAMES[c]}</name></Channel>" for c in range(channels))
    path.write_text(
        '<SpimData version="0.2"><BasePath type="relative">.</BasePath><SequenceDescription>'
        f'<ImageLoader format="bdv.{loader.replace("zarr", "multimg.zarr")}">'
        f'<{loader} type="relative">{container.name}</{loader}>'
        f"<zgroups>{''.join(groups) if loader == 'zarr' else ''}</zgroups></ImageLoader>"
        f'<ViewSetups>{"".join(setups)}<Attributes name="channel">{names}</Attributes></ViewSetups>'
        f'<Timepoints type="pattern"><integerpattern>0-{times - 1}</integerpattern></Timepoints>'
        f"</SequenceDescription><ViewRegistrations>{''.join(registrations)}</ViewRegistrations></SpimData>",
        "utf-8",
    )
    return path


def _write_view(container, setup, time, stack):
    factors = [[1, 1, 1], [2, 2, 1]]
    for level, voxels in enumerate((stack, stack[:, 1::2, 1::2])):
        if container.suffix == ".n5":
            write_json(container / f"setup{setup}/attributes.json", {"downsamplingFactors": factors})
            write_n5(container / f"setup{setup}/timepoint{time}/s{level}", voxels)
            continue
        with h5py.File(container, "a") as file:
            file.require_dataset(f"s{setup:02}/resolutions", (2, 3), float, data=factors)
            chunks = np.minimum(voxels.shape, (16, 128, 128))
            file.create_dataset(
                f"t{time:05}/s{setup:02}/{level}/cells", data=voxels.astype("int16"), chunks=tuple(chunks)
            )


def write_ndtiff(folder, tiles, corners=((0, 0),), camera=(1, 0, 0, 1), pages=None, other_axis=None):
    """Write positions with z from -1 on, and named channels. `pages` stops the acquisition."""
    times, channels, depth = tiles[0].shape[:3]
    stage = np.reshape(camera, (2, 2)) @ (np.array(corners)[:, ::-1].T * 0.5)
    folder.mkdir()
    path = folder / "scan_NDTiffStack.tif"
    places = []
    with tifffile.TiffWriter(path) as file:
        for t, tile, z, c in list(np.ndindex(times, len(tiles), depth, channels))[:pages]:
            places.append({other_axis or "time": t, "position": tile, "z": z - 1, "channel": NAMES[c]})
            a, b, c_, d = np.multiply(camera, 0.5)
            metadata = {"Axes": places[-1], "PixelSizeUm": 0.5, "PixelSizeAffine": f"{a};{b};0;{c_};{d};0"}
            metadata |= {
                f"{axis}Position_um_Intended": at
                for axis, at in zip("XYZ", (*stage[:, tile], 2 * z), strict=True)
            }
            file.write(
                tiles[tile][t, c, z], metadata=None, extratags=[(51123, "s", 0, json.dumps(metadata), False)]
            )
    with tifffile.TiffFile(path, is_ndtiff=False) as file, open(folder / "NDTiff.index", "wb") as index:
        for page, axes in zip(file.pages, places, strict=True):
            for text in (json.dumps(axes), path.name):
                index.write(struct.pack("<I", len(text)) + text.encode())
            tag = page.tags[51123]
            index.write(
                struct.pack(
                    "<8I", page.dataoffsets[0], *page.shape[::-1], 1, 0, tag.valueoffset, tag.count, 0
                )
            )
    return folder


def write_ome_tiff(path, tiles, corners=((0, 0),), **options):
    """Write each tile as an image, with the stage position of each plane in millimeters."""
    with tifffile.TiffWriter(path, ome=True, bigtiff=True) as file:
        for tile, (y, x) in zip(tiles, corners, strict=True):
            planes = int(np.prod(tile.shape[:3]))
            position = {"PositionX": [x / 2000] * planes, "PositionY": [y / 2000] * planes}
            position |= {"PositionXUnit": ["mm"] * planes, "PositionYUnit": ["mm"] * planes}
            sizes = {f"PhysicalSize{axis}": size for axis, size in zip("ZYX", VOXEL_SIZE, strict=True)}
            metadata = {
                "axes": "TCZYX",
                "Plane": position,
                "Channel": {"Name": NAMES[: tile.shape[1]]},
                **sizes,
            }
            file.write(tile, metadata=metadata, photometric="minisblack", **options)
    return path


def write_signed_imagej(path, voxels):
    """Write int16 as ImageJ does: as uint16, with a calibration that takes 32768 off."""
    stored = (voxels.astype(int) + 2**15).astype(np.uint16)
    metadata = {"axes": "ZYX", "cf": 0, "c0": -32768.0, "c1": 1.0, "min": 32000, "max": 34000}
    tifffile.imwrite(path, stored, imagej=True, metadata=metadata)
    return path


def write_metamorph(path, plane, position=(0, 0), calibrated="on"):
    properties = [
        ("spatial-calibration-state", "bool", calibrated),
        ("spatial-calibration-units", "string", "um"),
    ]
    for axis, at in zip("yx", position, strict=True):
        properties += [
            (f"spatial-calibration-{axis}", "float", 0.65),
            (f"stage-position-{axis}", "float", at),
        ]
    stated = "".join(f'<prop id="{name}" type="{kind}" value="{value}"/>' for name, kind, value in properties)
    description = f"<MetaData><PlaneInfo>{stated}</PlaneInfo></MetaData>"
    tifffile.imwrite(path, plane, description=description, software="MetaSeries", metadata=None)
    return path


# For each format of mosaics: a function of a folder, the tiles and their corners, which returns the path.
MOSAIC_WRITERS = {
    "czi": lambda folder, *mosaic: write_czi(folder / "scan.czi", *mosaic),
    "czi-zstd": lambda folder, *mosaic: write_czi(
        folder / "scan.czi", *mosaic, compression="zstd1:ExplicitLevel=1;PreProcess=HiLoByteUnpack"
    ),
    "nd2": lambda folder, *mosaic: write_nd2(folder / "scan.nd2", *mosaic),
    "lif": lambda folder, tiles, corners: write_lif(folder / "scan.lif", {"Scan": tiles}, corners=corners),
    "bdv-hdf5": lambda folder, *mosaic: write_bdv(folder / "scan.xml", *mosaic),
    "bdv-n5": lambda folder, *mosaic: write_bdv(folder / "scan.xml", *mosaic, loader="n5"),
    "bdv-zarr": lambda folder, *mosaic: write_bdv(folder / "scan.xml", *mosaic, loader="zarr"),
    "ndtiff": lambda folder, *mosaic: write_ndtiff(folder / "scan", *mosaic),
    "ome-tiff": lambda folder, *mosaic: write_ome_tiff(folder / "scan.ome.tif", *mosaic),
}
