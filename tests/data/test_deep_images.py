"""Images that aren't 8-bit: each sample type, and the one range of a run."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from image_files import load
from PIL import Image

from fedquad_flwr.data.decode import decode
from fedquad_flwr.data.describe import describe
from fedquad_flwr.errors import FedQuadError

# Every grey level once, and a colour picture of them.
RAMP = np.random.default_rng(0).permutation(256).reshape(16, 16)
COLOUR = np.dstack([RAMP, RAMP.T, RAMP[::-1]])


def save(path, values, **tags):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tif":
        tifffile.imwrite(path, values, **tags)
    elif path.suffix == ".ppm":
        path.write_bytes(b"P6 16 16 65535\n" + values.astype(">u2").tobytes())
    else:
        imagecodecs.imwrite(path, values, **tags)
    return str(path)


def pixels(root, **settings):
    return load(root, test_fraction=0, **settings).train.pixels.astype(int).squeeze()


def assert_shows(found, expected, within=1):
    assert np.abs(np.squeeze(found).astype(int) - expected).max() <= within


@pytest.mark.parametrize(
    ("dtype", "step", "black"),
    [
        ("int8", 1, -128),
        ("int16", 1, 0),
        ("int16", 12, -1024),
        (">i2", 16, 0),
        ("uint16", 16, 0),
        ("uint16", 257, 0),
        ("uint16", 2, 29000),
        ("int32", 1, 0),
        ("int32", 3, 10**9),
        ("uint32", 16843009, 0),
        ("uint64", 2**40, 0),
        ("float16", 1, -100),
        ("float32", 1 / 255, 0),
        ("float32", 1e-9, 0),
        ("float64", 0.01, -1.2),
    ],
)
def test_every_sample_type_keeps_its_contrast(tmp_path, dtype, step, black):
    values = (RAMP * step + black).astype(dtype)
    save(tmp_path / "files/a/0.tif", values, compression="lzw")
    np.savez(tmp_path / "a.npz", train_images=values[None], train_labels=[0])
    assert_shows(pixels(tmp_path / "files"), RAMP)
    assert_shows(pixels(tmp_path / "a.npz"), RAMP)


@pytest.mark.parametrize("suffix", ["png", "tif", "jp2", "ppm"])
def test_dim_16_bit_colour_is_not_black(tmp_path, suffix):
    save(tmp_path / f"a/0.{suffix}", COLOUR.astype(np.uint16) * 3)
    assert_shows(pixels(tmp_path), COLOUR)


def test_a_12_bit_jpeg_is_read(tmp_path):
    save(tmp_path / "a/0.jpg", RAMP.astype(np.uint16) * 16, level=100, bitspersample=12)
    assert_shows(pixels(tmp_path), RAMP)


def test_the_range_is_one_for_the_run_and_can_be_set(tmp_path):
    save(tmp_path / "bright/0.png", RAMP.astype(np.uint16) * 16)
    save(tmp_path / "dark/0.png", RAMP.astype(np.uint16) * 4)
    assert_shows(pixels(tmp_path), [RAMP, RAMP / 4])
    assert_shows(pixels(tmp_path, range=[0, 1020]), [np.minimum(4 * RAMP, 255), RAMP])
    assert_shows(pixels(tmp_path, rules=1), [RAMP * 16 / 257, RAMP * 4 / 257])
    with pytest.raises(FedQuadError, match=r"data\.range must be"):
        load(tmp_path, range=[5, 5])


def test_8_bit_images_and_fractions_keep_their_scale_beside_deep_ones(tmp_path):
    save(tmp_path / "a/0.png", RAMP.astype(np.uint8) // 2)
    save(tmp_path / "a/1.png", RAMP.astype(np.uint16) * 4 + 3000)
    save(tmp_path / "a/2.tif", RAMP.astype(np.float32) / 765)
    save(tmp_path / "a/3.tif", RAMP.astype(np.float32) + 3000)
    assert_shows(pixels(tmp_path), [RAMP // 2, RAMP, RAMP / 3, RAMP / 4])


@pytest.mark.parametrize(
    ("dtype", "odd", "count", "seen"),
    [
        ("uint16", 50000, 2, 255),
        ("uint16", 65535, 100, 255),
        ("uint16", 0, 30, 0),
        ("int16", -32768, 200, 0),
        ("int16", -9999, 100, 0),
        ("int32", -(10**7), 100, 0),
        ("float32", np.nan, 100, 0),
        ("float32", np.inf, 5, 255),
        ("float32", -3.4e38, 100, 0),
        ("float64", 1e300, 100, 255),
    ],
)
def test_hot_pixels_and_no_data_cost_no_contrast(tmp_path, dtype, odd, count, seen):
    values, expected = (RAMP * 2 + 9000).astype(dtype), RAMP.copy()
    where = np.isin(RAMP, range(10, 10 + count))  # neither the darkest nor the brightest
    values[where], expected[where] = odd, seen
    save(tmp_path / "a/0.tif", values)
    save(tmp_path / "a/1.tif", np.full_like(values, odd if count >= 100 else 9000))
    assert_shows(pixels(tmp_path)[0], expected)


def test_a_tagged_no_data_value_and_one_wild_image_cost_no_contrast(tmp_path):
    values = (RAMP + 1000).astype(np.int16)
    for i in range(9):
        save(tmp_path / f"a/{i}.tif", np.roll(values, i))
    save(tmp_path / "b/wild.tif", values * 30)
    for i in range(3):
        tagged = np.where(RAMP % 2, values, 1700).astype(np.int16)
        save(tmp_path / f"c/{i}.tif", tagged, extratags=[("GDAL_NODATA", "s", 0, "1700")])
    assert_shows(pixels(tmp_path)[[0, -1]], [RAMP, RAMP * (RAMP % 2)])


def test_a_small_bright_object_on_black_keeps_its_brightness(tmp_path):
    images = np.zeros((2, 16, 16), np.uint16)
    images[:, :4, :4] = np.array([1000, 4000])[:, None, None] + RAMP[:4, :4] % 8
    np.savez(tmp_path / "a.npz", train_images=images, train_labels=[0, 1])
    assert_shows(pixels(tmp_path / "a.npz"), images / 4007 * 255)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_every_photometric_reading_of_a_tiff(tmp_path, dtype):
    def shown(values, channels, **tags):
        white = {"uint8": 255, "uint16": 65535, "float32": 1}[dtype]
        path = save(tmp_path / "a.tif", (values * (white / 255)).astype(dtype), **tags)
        return decode(path, 16, channels)

    assert_shows(shown(RAMP, 1, photometric="miniswhite"), 255 - RAMP)
    planes = np.moveaxis(COLOUR, 2, 0)
    assert_shows(shown(planes, 3, photometric="rgb", planarconfig="separate"), COLOUR)
    assert_shows(shown(planes, 3, imagej=True, metadata={"axes": "CYX"}), COLOUR)
    bands = np.dstack([COLOUR, RAMP, RAMP])
    assert_shows(shown(bands, 5, photometric="minisblack", planarconfig="contig"), bands)
    assert_shows(shown(bands[..., :4], 3, photometric="rgb", extrasamples=["unspecified"]), COLOUR)

    alpha = np.full((16, 16, 1), 51)
    on_white, straight = COLOUR * 0.2 + 204, np.dstack([COLOUR, alpha])
    assert_shows(shown(straight, 3, photometric="rgb"), on_white)
    assert_shows(shown(straight[..., 2:], 1, extrasamples=["unassalpha"]), on_white[..., 2])
    premultiplied = np.dstack([COLOUR * 0.2, alpha])
    assert_shows(shown(premultiplied, 3, photometric="rgb", extrasamples=[1]), on_white, 2)
    if dtype != "float32":
        ink = np.dstack([255 - COLOUR, 0 * RAMP])
        assert_shows(shown(ink, 3, photometric="separated"), COLOUR)


@pytest.mark.parametrize("compression", [None, "tiff_lzw", "tiff_adobe_deflate", "packbits"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "LAB"])
def test_an_8_bit_tiff_is_what_pillow_shows(tmp_path, mode, compression):
    image = Image.fromarray(COLOUR.astype(np.uint8)).convert(mode)
    image.save(tmp_path / "a.tif", compression=compression)
    expected = np.asarray(image.convert("RGB"))
    assert_shows(decode(str(tmp_path / "a.tif"), 16, 3), expected, 3 * (mode == "YCbCr"))
    assert decode(str(tmp_path / "a.tif"), 16, 1).std() > 20


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_image_is_turned_as_pillow_turns_an_8_bit_one(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RAMP.astype(np.uint8)).save(tmp_path / "a.png", exif=exif)
    tag = ("Orientation", "H", 1, orientation)
    deep = save(tmp_path / "a.tif", RAMP.astype(np.uint16) * 9, extratags=[tag])
    assert np.array_equal(decode(deep, 16, 1), decode(str(tmp_path / "a.png"), 16, 1))


def test_what_is_transparent_in_16_bits_is_white_and_not_measured(tmp_path):
    values, clear = RAMP.astype(np.uint16) * 4, RAMP % 3 == 1
    values[clear] = 40000
    save(tmp_path / "a/0.png", np.dstack([values, np.uint16(65535) * ~clear]))
    Image.fromarray(values).save(tmp_path / "a/1.png", transparency=40000)
    assert_shows(pixels(tmp_path), [np.where(clear, 255, RAMP)] * 2)


@pytest.mark.parametrize("previews", ["flagged", "unflagged", "first", "nested"])
@pytest.mark.parametrize("photometric", ["rgb", "separated"])
def test_a_tiff_with_previews_gives_its_full_picture(tmp_path, previews, photometric):
    full = COLOUR if photometric == "rgb" else np.dstack([255 - COLOUR, 0 * RAMP])
    pages = [(full, {"subifds": 1} if previews == "nested" else {})]
    pages.insert(
        previews != "first", (0 * full[::2, ::2], {"subfiletype": previews != "unflagged"})
    )
    (tmp_path / "a").mkdir()
    with tifffile.TiffWriter(tmp_path / "a/0.tif") as file:
        for values, tags in pages:
            file.write(values.astype(np.uint8), photometric=photometric, **tags)
    assert_shows(pixels(tmp_path), COLOUR, 0)


@pytest.mark.parametrize(
    "tags", [{}, {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}}]
)
def test_a_stack_of_slices_is_refused(tmp_path, tags):
    save(tmp_path / "a/0.tif", np.stack([RAMP.astype(np.uint16)] * 5), **tags)
    with pytest.raises(FedQuadError, match="3-D volumes"):
        load(tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_real_sites_that_agree_have_the_pixels_of_their_simulation(tmp_path, seed):
    from fedquad_flwr.data.images.pixel_range import agreed_range

    rng = np.random.default_rng(seed)
    for site in "pqr":
        dtype = rng.choice(["uint8", "int16", "uint16", "float32"])
        white = {"uint8": 255, "float32": 1}.get(dtype) or rng.integers(100, 30000)
        for i in range(5):
            save(tmp_path / f"{site}/train/a/{i}.tif", (rng.random((8, 8)) * white).astype(dtype))
    agreed = agreed_range(load(tmp_path / site).range for site in "rpq")
    real = [load(tmp_path / site, range=list(agreed) or None).train.pixels for site in "pqr"]
    simulated = load(tmp_path)
    assert simulated.range == agreed
    assert np.array_equal(simulated.train.pixels, np.concatenate(real))


def test_check_tells_that_a_flat_signed_tiff_is_grey_and_flat(tmp_path):
    save(tmp_path / "a/0.tif", np.full((8, 8), 200, np.int16))
    assert "Pixels:  mean 200.0, deviation 0.0 (0 to 255)" in describe(load(tmp_path), 5)
