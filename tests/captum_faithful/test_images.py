"""Photos as people have them."""

import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from captum_faithful import read_image, sample_photo
from captum_faithful.images import images_in

PHOTO = Image.open(sample_photo()).resize((90, 60))
GRAY = PHOTO.convert("L")


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (GRAY, "gray.png", GRAY),
        (PHOTO.convert("CMYK"), "cmyk.jpg", PHOTO),
        (PHOTO.convert("RGBA"), "alpha.png", PHOTO),
        (GRAY.convert("LA"), "gray-alpha.png", GRAY),
        (PHOTO.quantize(), "palette.gif", PHOTO),
        (Image.fromarray(np.array(GRAY).astype(np.uint16) * 257), "16-bit.png", GRAY),
        (Image.fromarray((np.array(GRAY).astype(int) * 257).astype(">u2")), "16-bit.tif", GRAY),
        (Image.fromarray(np.array(GRAY).astype(np.float32) / 255), "float.tif", GRAY),
        (Image.new("RGBA", (90, 60)), "clear.png", Image.new("L", (90, 60), 255)),
    ],
)
def test_modes(tmp_path, image, name, expected):
    image.save(tmp_path / name, quality=95)
    read = read_image((tmp_path / name).rename(tmp_path / "猫.JPEG"))  # the name does not decide
    assert read.mode == "RGB"
    assert np.abs(np.array(read, float) - np.array(expected.convert("RGB"))).mean() < 3


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PHOTO.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "turned.png"), PHOTO)
    assert read_image(tmp_path / "turned.png", upright=False).size == (60, 90)


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    Image.new("L", (1, 1)).save(tmp_path / "huge.png")
    content = bytearray((tmp_path / "huge.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(ValueError, match=r"huge.png.*120 megapixels"):
        read_image(tmp_path / "huge.png")


@pytest.mark.parametrize("length", [0, 30, 3000])
def test_a_cut_file_is_named(tmp_path, length):
    (tmp_path / "cut.jpg").write_bytes(sample_photo().read_bytes()[:length])
    with pytest.raises(ValueError, match=r"Cannot read .*cut.jpg"):
        read_image(tmp_path / "cut.jpg")


def test_folders(tmp_path):
    for name in ("b.JPG", "sub/a.Png", "._b.jpg", ".hidden/c.jpg", "README.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert [path.name for path in images_in(tmp_path)] == ["b.JPG", "a.Png"]


@pytest.mark.parametrize(
    ("dtype", "white"), [("float32", 0.001), ("float32", 300), ("uint16", 4095), ("int32", 510)]
)
def test_a_range_that_the_type_does_not_tell_is_asked_for(tmp_path, dtype, white):
    Image.fromarray((np.array(GRAY) / 255 * white).astype(dtype)).save(tmp_path / "deep.tif")
    with pytest.raises(ValueError, match="--pixel-range"):
        read_image(tmp_path / "deep.tif")
    read = read_image(tmp_path / "deep.tif", pixel_range=(0, white))
    assert np.abs(np.array(read, int)[..., 0] - np.array(GRAY)).max() <= 1


@pytest.mark.parametrize("name", ["frame.png", "frame.tif", "frame.pgm"])
@pytest.mark.parametrize("hot_pixel", [3000, 4200, 65535])
def test_the_scale_of_a_file_never_depends_on_its_content(tmp_path, name, hot_pixel):
    frame = np.full((8, 8), 3000, np.uint16)
    frame[0, 0] = hot_pixel
    Image.fromarray(frame).save(tmp_path / name)
    assert read_image(tmp_path / name).getpixel((4, 4)) == (12, 12, 12)


@pytest.mark.parametrize("name", ["pages.tif", "frames.gif", "frames.webp", "frames.png"])
def test_several_pictures_in_one_file_are_refused(tmp_path, name):
    PHOTO.save(tmp_path / name, save_all=True, append_images=[PHOTO.rotate(180)])
    with pytest.raises(ValueError, match="2 pages or frames"):
        read_image(tmp_path / name)


def test_overviews_are_no_pages(tmp_path):
    PHOTO.save(tmp_path / "pyramid.tif", save_all=True, append_images=[PHOTO.reduce(2)])
    assert np.array_equal(read_image(tmp_path / "pyramid.tif"), PHOTO)


@pytest.mark.parametrize("n_rows", [1, 30])
def test_a_marker_of_missing_data_is_named(tmp_path, n_rows):
    values = np.array(GRAY, np.float32) / 255
    values[:n_rows, 0] = -9999
    Image.fromarray(values).save(tmp_path / "gaps.tif")
    with pytest.raises(ValueError, match="from -9999 to"):
        read_image(tmp_path / "gaps.tif")


def test_a_folder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("cats"):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    (tmp_path / "cats").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(OSError, match=r"Cannot list .*cats"):
        list(images_in(tmp_path))
