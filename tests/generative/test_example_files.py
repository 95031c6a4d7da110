"""How the examples read and write files. Nothing is synthesised or trained here."""

import numpy as np
import pytest
import skimage.data
import soundfile
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from examples import image_texture, sound_texture
from examples.digits import read_table

COLOR = skimage.data.astronaut()[100:137, 200:251]
DEEP_GREY = COLOR[..., 0].astype(np.uint16) * 16
SOUND = np.random.default_rng(0).uniform(-0.5, 0.5, (1000, 2))


@pytest.mark.parametrize("pixels", [COLOR, np.dstack([COLOR, COLOR[..., 0]]), DEEP_GREY])
def test_a_png_keeps_its_pixels(tmp_path, pixels):
    Image.fromarray(pixels).save(path := tmp_path / "in.png")
    assert_array_equal(image_texture.read(path), pixels, strict=True)


@pytest.mark.parametrize("mode", ["P", "CMYK", "LAB"])
def test_other_codings_are_read_as_colors(tmp_path, mode):
    picture = Image.fromarray(COLOR).convert(mode)
    picture.save(path := tmp_path / "in.tiff")
    assert_array_equal(image_texture.read(path), picture.convert("RGB"))


def test_a_phones_photograph_is_turned_upright_and_its_preview_ignored(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture = Image.fromarray(np.rot90(COLOR))
    frames = {"save_all": True, "append_images": [picture.reduce(4)]}
    picture.save(
        path := tmp_path / "in.jpg", "MPO", exif=exif, quality=100, subsampling=0, **frames
    )
    assert_allclose(image_texture.read(path), COLOR.astype(float), atol=5)


def test_shrinking_averages_blocks(tmp_path):
    Image.fromarray(DEEP_GREY[:36, :50]).save(path := tmp_path / "in.png")
    blocks = DEEP_GREY[:36, :50].reshape(18, 2, 25, 2)
    assert_allclose(image_texture.read(path, shrink=2), blocks.mean((1, 3)), atol=1)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [(np.dstack([DEEP_GREY] * 3), "16-bit channels"), (np.stack([DEEP_GREY] * 5), "5 frames")],
)
def test_an_image_that_would_be_read_in_part_is_refused(tmp_path, pixels, message):
    tifffile.imwrite(path := tmp_path / "in.tiff", pixels)
    with pytest.raises(ValueError, match=message):
        image_texture.read(path)


@pytest.mark.parametrize("name", ["out.gif", "out.webp", "out.jpg"])
def test_deep_pixels_are_not_clipped_into_a_shallow_format(tmp_path, name):
    with pytest.raises(ValueError, match="cannot hold uint16"):
        image_texture.check_writable(DEEP_GREY, tmp_path / name)


@pytest.mark.parametrize(
    ("name", "subtype", "bits"),
    [("a.wav", "PCM_U8", 8), ("a.wav", "PCM_24", 24), ("a.wav", "FLOAT", 24), ("a.flac", None, 16)],
)
def test_sounds_of_any_depth_are_read_on_one_scale(tmp_path, name, subtype, bits):
    soundfile.write(tmp_path / name, SOUND, 22_050, subtype)
    sound, rate = sound_texture.read(tmp_path / name)
    assert rate == 22_050
    assert_allclose(sound, SOUND, atol=2.0 ** (1 - bits))


def test_a_faint_sound_survives_being_written(tmp_path):
    path = tmp_path / "out.wav"
    soundfile.write(path, 1e-5 * SOUND, 8000, **sound_texture.choose_encoding(path, 8000))
    assert_allclose(sound_texture.read(path)[0] / 1e-5, SOUND, atol=0.02)


def test_a_rate_that_the_output_cannot_hold_is_refused(tmp_path):
    with pytest.raises(ValueError, match="sample rates"):
        sound_texture.choose_encoding(tmp_path / "out.mp3", 96_000)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a,b\n1,2.5\n-3,4\n", {}),
        ("\ufeff\r\na\t b\t\r\n1\t2.5\t\r\n\t\t\r\n−3\t4e0\t\r\n", {}),
        ("Survey\na;b\n1;2,5\n-3;4\n", {"skip": 1, "decimal": ","}),
        ('"",b,a,site\n1,2.5,1,x\n2,4,-3,y\n', {"columns": ["a", "b"]}),
    ],
)
def test_tables_are_read_as_people_save_them(tmp_path, text, options):
    (path := tmp_path / "table.csv").write_bytes(text.encode())
    assert read_table(path, **options).to_dict("list") == {"a": [1, -3], "b": [2.5, 4]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n\n1;2,5\n", "Line 3, column 'b': '2,5'"),
        ("a,b\n1,\n", "Line 2, column 'b'"),
        ("1,2\n3,4\n", "Add a header"),
        ("Survey\na,b\n1,2\n", "--skip"),
        (",a\n0,5\n", "--columns"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(tmp_path, text, message):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_table(path)
