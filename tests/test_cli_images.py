"""Images as Pillow writes them, against what Pillow reads back."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from command import assert_same
from onnx_models import node
from PIL import ExifTags, Image, ImageOps

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = RGB[..., 0]


def scaled(pixels):
    return np.asarray(pixels, np.float32) / 255


def gradient():
    """An image that is smooth enough for JPEG decoders to agree on."""
    rows, columns = np.mgrid[:48, :64]
    return Image.fromarray(np.stack([rows * 5, columns * 3, rows + columns], -1).astype("u1"))


def seen(command, image, shape, *arguments, dtype="f4", name="in.png", **options):
    """What an input of this shape receives for the image."""
    command.identity(dtype, shape)
    image.save(name, **options)
    return command.outputs("--input", name, *arguments)["y"]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_every_colour_type(command, mode):
    image = Image.fromarray(RGB).convert(mode)
    assert_same(seen(command, image, [1, 6, 8, 3])[0], scaled(image.convert("RGB")))
    grey = seen(command, image, [1, 1, 6, 8])[0, 0]
    np.testing.assert_allclose(grey, scaled(image.convert("L")), atol=0.51 / 255)
    assert command.notes == ""


def test_grey_is_the_same_however_it_is_stored(command):
    levels = np.arange(256, dtype="u1").reshape(16, 16)
    for pixels in [levels, np.stack([levels] * 3, -1), levels.astype("u2") * 257]:
        assert_same(seen(command, Image.fromarray(pixels), [1, 1, 16, 16])[0, 0], scaled(levels))


def test_sixteen_bits_keep_their_precision(command):
    pixels = np.array([[0, 1], [258, 65535]], "u2")
    got = seen(command, Image.fromarray(pixels), [1, 1, 2, 2])
    assert_same(got[0, 0], pixels.astype("f4") / 65535)


@pytest.mark.parametrize("background", ["white", "black", "none"])
@pytest.mark.parametrize(("mode", "channels"), [("RGB", 3), ("L", 1)])
def test_transparent_pixels_show_the_background(command, background, mode, channels):
    image = expected = Image.fromarray(np.dstack([RGB, GREY]))
    if background != "none":
        expected = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    got = seen(command, image, [1, 6, 8, channels], "--background", background)
    np.testing.assert_allclose(got.squeeze(), scaled(expected.convert(mode)), atol=1.01 / 255)
    assert command.notes == ""


def test_a_model_that_takes_alpha_gets_it(command):
    pixels = np.dstack([RGB, GREY])
    assert_same(seen(command, Image.fromarray(pixels), [1, 6, 8, 4])[0], scaled(pixels))
    assert command.notes == ""


@pytest.mark.parametrize(
    ("pixels", "shape", "expected"),
    [
        (RGB, [1, 3, 6, 8], RGB.transpose(2, 0, 1)[None]),
        (RGB, [None, 3, None, None], RGB.transpose(2, 0, 1)[None]),
        (RGB, None, RGB.transpose(2, 0, 1)[None]),
        (RGB, [None, None, None, 3], RGB[None]),
        (RGB, [3, 6, 8], RGB.transpose(2, 0, 1)),
        (RGB, [6, 8, 3], RGB),
        (RGB, [1, 144], RGB.transpose(2, 0, 1).reshape(1, -1)),
        (GREY, None, GREY[None, None]),
        (GREY, [1, 6, 8, 1], GREY[None, ..., None]),
        (GREY, [None, 6, 8], GREY[None]),
        (GREY, [6, 8], GREY),
        (GREY, [None, 48], GREY.reshape(1, -1)),
        (GREY, [48], GREY.ravel()),
    ],
)
def test_layouts(command, pixels, shape, expected):
    assert_same(seen(command, Image.fromarray(pixels), shape), scaled(expected))


@pytest.mark.parametrize(
    ("shape", "size"), [([1, 1, 3, 5], (5, 3)), ([1, 1, 13, 11], (11, 13)), ([1, 16], (4, 4))]
)
def test_resizing_matches_pillow(command, shape, size):
    expected = Image.fromarray(scaled(GREY)).resize(size, Image.Resampling.BILINEAR)
    got = seen(command, Image.fromarray(GREY), shape)
    np.testing.assert_allclose(got, np.reshape(expected, shape), atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "progressive"), [("RGB", False), ("RGB", True), ("L", False), ("CMYK", False)]
)
def test_jpeg(command, mode, progressive):
    image = gradient().convert(mode)
    got = seen(command, image, [1, 48, 64, 3], name="IN.JPG", quality=95, progressive=progressive)
    with Image.open("IN.JPG") as stored:
        np.testing.assert_allclose(got[0], scaled(stored.convert("RGB")), atol=5 / 255)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_under_a_wrong_ending(command, kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    got = seen(command, gradient(), [1, None, None, 3], name="in.npy", format=kind, exif=exif)
    with Image.open("in.npy") as stored:
        np.testing.assert_allclose(got[0], scaled(ImageOps.exif_transpose(stored)), atol=5 / 255)


@pytest.mark.parametrize(
    ("name", "kind"), [("IN.PNG", "PNG"), ("IN.JPG", "JPEG"), ("in.jpg", "PNG")]
)
def test_the_ending_does_not_matter(command, name, kind):
    expected = seen(command, gradient(), [1, 48, 64, 3], name=f"in.{kind.lower()}")
    assert_same(seen(command, gradient(), [1, 48, 64, 3], name=name, format=kind), expected)


@pytest.mark.parametrize("channels_last", [False, True])
def test_mean_and_std(command, channels_last):
    shape = [1, 6, 8, 3] if channels_last else [1, 3, 6, 8]
    got = seen(command, Image.fromarray(RGB), shape, "--mean", "-0.5,0.25,1", "--std", "0.2")
    expected = (scaled(RGB) - np.float32([-0.5, 0.25, 1])) / np.float32(0.2)
    assert_same(got[0], expected if channels_last else expected.transpose(2, 0, 1))


def test_other_input_types(command):
    image = Image.fromarray(RGB)
    assert_same(seen(command, image, [1, 6, 8, 3], dtype="u1")[0], RGB)
    assert "raw pixels" in command.refusal("--input", "in.png", "--mean", "0.5")
    assert_same(seen(command, image, [1, 6, 8, 3], dtype="f2")[0], scaled(RGB).astype("f2"))
    command.identity("i8", [1, 6, 8, 3])
    assert "floats or of uint8" in command.refusal("--input", "in.png")


def test_normalization_that_cannot_apply_is_refused(command):
    np.save("x.npy", seen(command, Image.fromarray(RGB), [1, 3, 6, 8]))
    assert "--std has 2 values" in command.refusal("--input", "in.png", "--std", "1,2")
    assert "apply to images" in command.refusal("--input", "x.npy", "--mean", "0.5")
    for value in ["0", "nan", "red"]:
        assert "--std" in command.run("--input", "in.png", "--std", value, status=2).stderr


def test_images_form_a_batch_if_the_model_has_an_axis_for_it(command):
    Image.fromarray(RGB).save("a.png")
    Image.fromarray(~RGB).save("b.png")
    arguments = ["--input", "b.png", "--input", "a.png"]
    command.identity("u1", [1, 6, 8, 3])
    assert_same(command.outputs(*arguments)["y"], np.stack([~RGB, RGB]))
    command.identity("u1", [None, None, 3])
    assert "no batch axis" in command.refusal(*arguments)


@pytest.mark.parametrize("shape", [[1, 7], [1, None], [1, 5, 6, 8], [1, 1, 3, 6, 8], []])
def test_an_input_that_is_no_image_is_refused(command, shape):
    command.identity("f4", shape)
    Image.fromarray(RGB).save("in.png")
    assert "not the shape of an image" in command.refusal("--input", "in.png")


@pytest.mark.parametrize("name", ["in.png", "in.jpg", "in.bmp", "in.webp", "in.tif"])
@pytest.mark.parametrize("share", [0.1, 0.6, 0.9])
def test_a_cut_off_image_is_refused(command, name, share):
    command.identity("f4", [1, 3, 6, 8])
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), "u1")).save(name)
    whole = Path(name).read_bytes()
    Path(name).write_bytes(whole[: int(share * len(whole))])
    assert "cannot be decoded" in command.refusal("--input", name)


def test_a_jpeg_ends_at_its_own_end_marker(command):
    options = {"comment": b"\xff\xd9", "restart_marker_blocks": 2}
    expected = seen(command, gradient(), [1, 48, 64, 3], name="in.jpg", **options)
    whole = Path("in.jpg").read_bytes()
    Path("in.jpg").write_bytes(whole + b"a trailer \xff\xda")
    assert_same(command.outputs("--input", "in.jpg")["y"], expected)
    Path("in.jpg").write_bytes(whole[:-50])
    assert "cut off" in command.refusal("--input", "in.jpg")


def test_a_huge_declared_image_is_refused(command):
    command.identity("f4", [1, 1, 6, 8])
    Image.fromarray(GREY).save("in.png")
    png = bytearray(Path("in.png").read_bytes())
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    Path("in.png").write_bytes(png)
    assert "60000 by 60000 pixels" in command.refusal("--input", "in.png")


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *(("in.bmp", mode, {}) for mode in ["1", "L", "P", "RGB"]),
        *(("in.tif", mode, {}) for mode in ["1", "L", "RGB", "RGBA", "CMYK"]),
        *(("in.tif", "RGB", {"compression": kind}) for kind in ["tiff_lzw", "tiff_adobe_deflate"]),
        ("in.webp", "RGB", {"lossless": True}),
        ("in.webp", "RGB", {"quality": 90}),
    ],
)
def test_other_formats(command, name, mode, options):
    got = seen(command, gradient().convert(mode), [1, 48, 64, 3], name=name, **options)
    with Image.open(name) as stored:
        np.testing.assert_allclose(got[0], scaled(stored.convert("RGB")), atol=1.1 / 255)


def test_a_tiff_with_premultiplied_alpha(command):
    command.identity("f4", [1, 6, 8, 4])
    premultiplied = Image.fromarray(np.dstack([RGB, GREY])).convert("RGBa").tobytes()
    Image.frombytes("RGBA", (8, 6), premultiplied).save("in.tif")
    # Pillow writes only straight alpha, so the tag ExtraSamples is changed afterwards.
    straight, associated = (struct.pack("<HHIH", 338, 3, 1, kind) for kind in (2, 1))
    contents = Path("in.tif").read_bytes()
    assert straight in contents
    Path("in.tif").write_bytes(contents.replace(straight, associated))
    with Image.open("in.tif") as stored:
        np.testing.assert_allclose(
            command.outputs("--input=in.tif")["y"][0], scaled(stored), atol=1 / 255
        )


@pytest.mark.parametrize("name", ["in.tif", "in.png", "in.webp"])
def test_no_frame_or_page_is_dropped(command, name):
    command.identity("f4", None)
    gradient().save(name, save_all=True, append_images=[ImageOps.invert(gradient())])
    assert "several frames or pages" in command.refusal("--input", name)


def test_transparency_is_refused_without_a_background(command):
    command.identity("f4", [1, 3, 6, 8])
    Image.fromarray(np.dstack([RGB, GREY])).save("alpha.png")
    Image.fromarray(GREY).save("keyed.png", transparency=int(GREY[0, 0]))
    for name in "alpha.png", "keyed.png":
        assert "give --background" in command.refusal("--input", name)


@pytest.mark.parametrize("mode", ["F", "P"])
def test_a_tiff_of_floats_or_with_a_palette_is_refused(command, mode):
    command.identity("f4", None)
    gradient().convert(mode).save("in.tif")
    assert "in.tif" in command.refusal("--input", "in.tif")


@pytest.mark.parametrize(
    ("size", "resized", "corner"),
    # What torchvision's Resize(12) and CenterCrop(9) do.
    [((40, 30), (16, 12), (4, 2)), ((20, 24), (12, 14), (2, 2)), ((7, 5), (16, 12), (4, 2))],
)
def test_resize_and_crop_as_torchvision(command, size, resized, corner):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), "u1"))
    whole = scaled(image.resize(resized, Image.Resampling.BILINEAR))
    expected = whole[corner[1] :, corner[0] :][:9, :9]
    for shape, flags, wanted in [
        ([1, 9, 9, 3], [], expected),
        ([1, None, None, 3], ["--crop=9"], expected),
        ([1, None, None, 3], [], whole),
    ]:
        got = seen(command, image, shape, "--resize=12", *flags)
        np.testing.assert_allclose(got[0], wanted, atol=1.01 / 255)


def test_a_crop_that_cannot_apply_is_refused(command):
    np.save("x.npy", got := seen(command, Image.fromarray(RGB), [1, 4, 4, 3], "--crop=4"))
    assert_same(got[0], scaled(RGB[1:5, 2:6]))
    assert "--crop is 5" in command.refusal("--input=in.png", "--crop=5")
    assert "larger --resize" in command.refusal("--input=in.png", "--resize=3")
    assert "65536 on a side" in command.refusal("--input=in.png", f"--resize={2**40}")
    assert "apply to images" in command.refusal("--input=x.npy", "--resize=4")


@pytest.mark.parametrize(
    ("pixels", "dtype", "shape", "flags"),
    [
        (RGB, "f4", [1, 3, 6, 8], ["--mean=0.5,0.4,0.3", "--std=0.2"]),
        (RGB, "u1", [1, 6, 8, 3], []),
        (GREY, "f4", [6, 8], []),
        (np.dstack([RGB, GREY]), "f4", [1, 4, 6, 8], []),
    ],
)
def test_an_image_comes_back_as_a_picture(command, pixels, dtype, shape, flags):
    command.identity(dtype, shape)
    Image.fromarray(pixels).save("in.png")
    assert command.run("--input=in.png", "--output=out.png", *flags).stderr == ""
    with Image.open("out.png") as picture:
        assert_same(np.asarray(picture), pixels)


def test_a_picture_is_clipped_only_a_little_and_is_one_image(command):
    def brighten(levels):
        constants = {"k": np.float32(levels / 255)}
        command.model(
            [node("Add", ["x", "k"], ["y"])], {"x": ("f4", [1, 1, 6, 8])}, None, constants
        )

    Image.fromarray(GREY).save("in.png")
    brighten(-128)
    assert "far beyond black or white" in command.refusal("--input=in.png", "--output", "out.png")
    brighten(25)
    done = command.run("--input=in.png", "--output=out.png")
    assert f"clipped {np.sum(GREY > 230)} " in done.stderr
    assert "one image" in command.refusal("--input", "in.png", "in.png", "--output", "out.png")
    with Image.open("out.png") as picture:
        assert_same(np.asarray(picture), np.minimum(GREY.astype("i4") + 25, 255).astype("u1"))


@pytest.mark.parametrize(
    "contents",
    [
        b"P1\n2 1\n1 0\n",
        b"P2\n# " + b"long " * 60 + b"\n2 1\n15\n0 15\n",
        b"P3 2 1 255 0 0 0 255 255 255\n",
        b"P4\n2 1\n\x80",
        b"P5\n2 1\n1023\n\0\0\x03\xff",
        b"P6\n2 1\n255\n\0\0\0\xff\xff\xff",
    ],
    ids=range(1, 7),
)
def test_netpbm_images(command, contents):
    command.identity("u1", [1, 1, 1, 2])
    (command.folder / "in.pnm").write_bytes(contents)
    assert command.outputs("--input=in.pnm")["y"].ravel().tolist() == [0, 255]
