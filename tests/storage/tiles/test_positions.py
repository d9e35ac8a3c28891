"""Files of tile positions, as people and their programs save them."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import volproc as vp
from tests.properties import examples
from volproc.storage.tiles.fiji import format_fiji
from volproc.storage.tiles.position_files import locate_tiles, parse_positions, read_positions
from volproc.storage.tiles.positions import PIXELS

NAMES = st.lists(
    st.builds("t{}{}".format, st.text("aZ09 _,()-éßµ細", max_size=8), st.sampled_from([".tif", ".ome.zarr"])),
    min_size=1,
    max_size=5,
    unique=True,
)
NUMBER = st.integers(-(10**8), 10**8).map(lambda n: n / 100)
TITLES = st.sampled_from([[], ["Scan of 3 May"], ["# exported", ""], ["Slide 4", "", "Objective: 20x"]])
NEWLINES = st.sampled_from(["\n", "\r\n", "\r"])
few = examples(50)


@st.composite
def listings(draw, ndims=(2, 3)):
    names, ndim = draw(NAMES), draw(st.sampled_from(ndims))
    return names, [draw(st.tuples(*[NUMBER] * ndim)) for _ in names]


def parsed(text):
    found = parse_positions(text, "list")
    return found.names, found.coordinates


@few
@given(
    listings(),
    TITLES,
    NEWLINES,
    st.sampled_from(["dim = {}", "DIM={}", "# {}"]),
    st.sampled_from([", ", ","]),
)
def test_fiji_files_give_back_what_was_written(listing, titles, newline, head, comma):
    rows = [f"{name}; ; ({comma.join(map(str, at))})" for name, at in zip(*listing, strict=True)]
    assert parsed(newline.join([*titles, head.format(len(listing[1][0])), "", *rows, ""])) == listing


@few
@given(listings())
def test_exports_for_fiji_can_be_read_again(listing):
    assert parsed(format_fiji(*listing)) == listing


@few
@given(listings(ndims=[2]), TITLES, NEWLINES)
def test_mist_files_give_back_what_was_written(listing, titles, newline):
    rows = [
        f"file: {n}; corr: 0,9; position: ({x}, {y}); grid: (1, 0);"
        for n, (x, y) in zip(*listing, strict=True)
    ]
    assert parsed(newline.join([*titles, *rows])) == listing


@few
@given(
    listings(),
    TITLES,
    NEWLINES,
    st.sampled_from([",.", ";,", ";.", "\t.", "\t,", ",,"]),
    st.sampled_from(["{} (um)", "{}_um", "Stage {} [µm]", " {} in microns", "Position {} (μm)"]),
    st.booleans(),
    st.data(),
)
def test_tables_give_back_what_was_written(listing, titles, newline, marks, label, capitals, data):
    axes = "xyz"[: len(listing[1][0])]
    rows = [["File name", *(label.format(axis.upper() if capitals else axis) for axis in axes), "note"]]
    rows += [[n, *(str(v).replace(".", marks[1]) for v in at), "ok"] for n, at in zip(*listing, strict=True)]
    order, text = data.draw(st.permutations(range(len(rows[0])))), io.StringIO()
    writer = csv.writer(text, delimiter=marks[0], lineterminator=newline)
    writer.writerows([*([title] for title in titles), *([row[i] for i in order] for row in rows), [""] * 3])
    assert parsed(text.getvalue()) == listing
    assert set(parse_positions(text.getvalue(), "list").units) == {"micrometer"}


@few
@given(
    st.sampled_from(["dim = 2\na; ; (1, 2)\n", "file: a; position: (1, 2);\n", "file,x,y\na,1,2\n", ""]),
    st.text(st.sampled_from('ab019 ,;:.()-e#="\n\t\0')) | st.text(),
)
def test_any_text_is_read_or_refused(start, rest):
    try:
        found = parse_positions(start + rest, "list")
    except vp.InputError as error:
        assert str(error).startswith("list")
    else:
        assert np.isfinite(found.coordinates).all()
        assert np.shape(found.coordinates) == (len(found.names), len(found.units))


@pytest.mark.parametrize("end", ["", "\x1a"], ids=["plain", "DOS"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"]
)
def test_accents_survive_each_encoding(tmp_path, encoding, end):
    (tmp_path / "t.csv").write_bytes(f"file;x (µm);y (µm)\r\nCœur é 1.tif;1,5;2\r\n{end}".encode(encoding))
    found = read_positions(tmp_path / "t.csv")
    assert (found.names, found.coordinates) == (["Cœur é 1.tif"], [(1.5, 2)])
    assert found.units == ("micrometer", "micrometer")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("plain_rows", [0, 20_000])
def test_a_single_accent_is_read_wherever_it_is(tmp_path, encoding, plain_rows):
    text = "file,x,y\n" + "tile.tif,0,0\n" * plain_rows + "é.tif,1,2"
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert read_positions(tmp_path / "t.csv").names[-1] == "é.tif"


@pytest.mark.parametrize(("title", "encoding"), [("試料、表", "shift_jis"), ("Образец ќ", "cp1251")])
def test_a_title_in_another_encoding_does_no_harm(tmp_path, title, encoding):
    (tmp_path / "t.csv").write_bytes(f"{title}\nfile,x,y\na.tif,1,2\n".encode(encoding))
    assert read_positions(tmp_path / "t.csv").coordinates == [(1, 2)]


@pytest.mark.parametrize("encoding", ["cp437", "shift_jis", "gbk", "big5", "euc_kr", "cp1253", "ascii"])
def test_a_garbled_micro_sign_is_refused_and_never_read_as_meters(tmp_path, encoding):
    micro = "\N{MICRO SIGN}" if encoding == "cp437" else "\N{GREEK SMALL LETTER MU}"
    (tmp_path / "t.csv").write_bytes(f"file,x ({micro}m),y (um)\na.tif,1,2\n".encode(encoding, "replace"))
    with pytest.raises(vp.InputError, match=r"line 1.*'x \(um\)'"):
        read_positions(tmp_path / "t.csv")


def test_a_file_that_is_not_text_is_refused(tmp_path):
    (tmp_path / "t.xlsx").write_bytes(b"PK\x03\x04" + bytes(range(256)))
    with pytest.raises(vp.InputError, match="is not text"):
        read_positions(tmp_path / "t.xlsx")


def test_a_no_break_space_is_a_space(tmp_path):
    (tmp_path / "t.txt").write_bytes("file:\xa0a.tif;\xa0position:\xa0(1,\xa02);".encode())
    assert read_positions(tmp_path / "t.txt").names == ["a.tif"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dim = 3\na.tif; ; (1.0, 2.0, 3.0)\nb.tif; ; (1.0, 2.0)", "line 3.*3 numbers"),
        ("dim = 2\n\na.tif; ; (1.0, 2.0\nb.tif; ; (1.0, 2.0)", "line 3"),
        ("dim = 4\na.tif; ; (1, 2, 3, 4)", "line 1.*2 or 3"),
        ("dim = 2\na.tif; ; (NaN, 2)", "line 2.*NaN"),
        ("dim = 2\na.lif; 3; (1, 2)", "line 2.*series 3"),
        ("file: a; position: (1, 2);\nfile: b; position: 3", "line 2"),
        ("file,x,y\na,1,2\nb,1,5,2,5", "line 3"),
        ("file,x,y\na,1,2\nb,,2", "line 3"),
        ("file;x;y\na;1.234;2", "line 2.*thousands"),
        ("file;x;y\na;1,5;2\nb;1.5;2", "line 3"),
        ("file,x (furlong),y (um)\na,1,2", "line 1.*furlong"),
        ("file,x (\ufffdm),y (um)\na,1,2", "line 1.*need one column"),
        ("file,x,y\n", "lists no tiles"),
        ("west, b.tif, a.tif, 0.1, 230, 5", "line 1"),
    ],
)
def test_errors_name_the_line(text, message):
    with pytest.raises(vp.InputError, match=message):
        parse_positions(text, "list")


def test_names_are_found_whatever_their_case_accents_and_slashes(tmp_path):
    (tmp_path / "Raw").mkdir()
    (tmp_path / "Raw" / "Cafe\u0301.TIF").touch()
    listing = parse_positions("dim = 2\nraw\\caf\u00e9.tif; ; (0, 0)", "list")
    assert listing.units == (PIXELS, PIXELS)
    assert locate_tiles(listing, tmp_path / "list.txt") == [str(tmp_path / "Raw" / "Cafe\u0301.TIF")]


@pytest.mark.parametrize(("name", "message"), [("b.tif", "no tile"), ("./a.tif", "line 2 already")])
def test_a_missing_or_repeated_tile_is_named_with_its_line(tmp_path, name, message):
    (tmp_path / "a.tif").touch()
    with pytest.raises(vp.InputError, match=f"line 3.*{message}"):
        locate_tiles(parse_positions(f"file,x,y\na.tif,0,0\n{name},5,0", "list"), tmp_path / "list.csv")
