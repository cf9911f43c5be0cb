import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from lpld.data import headers, images
from lpld.data.images import estimate_intensity_range, find_images, load_image, read_header, scan_images
from lpld.utils.errors import LpldError
from lpld.utils.files import OUTPUT_MARKER
from tests.data.writers import create_exif, write_file, write_image

needs_avif = pytest.mark.skipif(not images.HAS_AVIF, reason="Pillow was built without AVIF")


def write_array(path, array):
    Image.fromarray(array).save(path)
    return path


def get_relative_names(paths, root):
    return [path.relative_to(root).as_posix() for path in paths]


@pytest.mark.parametrize(
    ("mode", "color", "suffix", "expected"),
    [
        ("RGB", (10, 120, 200), ".BMP", (10, 120, 200)),
        ("RGB", (10, 120, 200), ".webp", (10, 120, 200)),
        ("RGB", (10, 120, 200), ".ppm", (10, 120, 200)),
        pytest.param("RGB", (10, 120, 200), ".avif", (10, 120, 200), marks=needs_avif),
        ("1", 1, ".png", (255, 255, 255)),
        ("L", 90, ".jpg", (90, 90, 90)),
        ("P", (10, 120, 200), ".png", (10, 120, 200)),
        ("RGBA", (200, 0, 0, 0), ".png", (255, 255, 255)),
        ("LA", (0, 128), ".png", (127, 127, 127)),
        ("CMYK", (255, 0, 0, 0), ".jpg", (0, 255, 255)),
        ("I;16", 100 * 257, ".png", (100, 100, 100)),
        ("I;16B", 100 * 257, ".tif", (100, 100, 100)),
        ("I", 100 * 257, ".tiff", (100, 100, 100)),
        ("F", 0.2, ".tif", (51, 51, 51)),
    ],
)
def test_load_image_converts_every_mode_to_rgb(mode, color, suffix, expected, tmp_path):
    path = tmp_path / f"ä b{suffix}"
    Image.new(mode, (8, 6), color).save(path)
    assert find_images(tmp_path) == [path]
    image = load_image(path)
    assert (image.mode, image.size) == ("RGB", (8, 6))
    assert image.getpixel((3, 3)) == pytest.approx(expected, abs=2)


def test_transparent_palette_entry_becomes_white(tmp_path):
    Image.new("P", (4, 4), (200, 0, 0)).save(tmp_path / "a.png", transparency=0)
    assert load_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_exif_orientation_matches_pillow(orientation, suffix, tmp_path):
    path = write_image(tmp_path / f"a{suffix}", size=(12, 8), exif=create_exif(orientation))
    with path.open("rb") as file, Image.open(file) as reference:
        assert np.array_equal(load_image(path), ImageOps.exif_transpose(reference))
    expected_size = (8, 12) if orientation > 4 else (12, 8)
    assert read_header(path).upright_size == load_image(path).size == expected_size
    assert read_header(path).stored_size == load_image(path, upright=False).size


@pytest.mark.parametrize("read", [load_image, read_header])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".bmp", ".tif"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_image_is_reported(read, suffix, kept_fraction, tmp_path):
    path = write_image(tmp_path / f"truncated{suffix}")
    os.truncate(path, int(path.stat().st_size * kept_fraction))
    with pytest.raises(LpldError, match=rf"truncated\{suffix}: cannot be read"):
        read(path)


def test_trailing_data_after_jpeg_is_accepted(tmp_path):
    path = write_image(tmp_path / "motion.jpg")
    write_file(path, path.read_bytes() + b"video" * 100)
    assert read_header(path).stored_size == (96, 64)


@pytest.mark.parametrize(
    ("dtype", "suffix", "cold", "warm"),
    [
        (np.uint16, ".tiff", 7400, 7600),
        (np.uint16, ".png", 900, 1100),
        (np.uint16, ".pgm", 7400, 7600),
        (np.int32, ".tiff", -300, 90_000),
        (np.float32, ".tiff", 283.5, 309.5),
    ],
)
def test_one_intensity_range_serves_all_raw_images(dtype, suffix, cold, warm, tmp_path):
    pixels = np.full((64, 96), cold, dtype)
    pixels[16:48, 24:72] = warm
    contrasted = write_array(tmp_path / f"a{suffix}", pixels)
    uniform = write_array(tmp_path / f"b{suffix}", np.full_like(pixels, cold + (warm - cold) / 5))
    intensity_range = estimate_intensity_range([contrasted, uniform])
    assert intensity_range == (cold, warm)
    assert load_image(contrasted, intensity_range=intensity_range).getextrema() == ((0, 255),) * 3
    assert load_image(uniform, intensity_range=intensity_range).getpixel((0, 0)) == (51, 51, 51)


def test_intensity_range_ignores_padding_and_outliers(tmp_path):
    pixels = np.tile(np.linspace(7000, 8000, 100, dtype=np.float32), (100, 1))
    pixels[:20] = 0
    pixels[50, :3] = (16383, np.nan, np.inf)
    path = write_array(tmp_path / "a.tiff", pixels)
    intensity_range = estimate_intensity_range([path, write_file(tmp_path / "corrupt.tiff", "")])
    assert intensity_range == pytest.approx((7000, 8000), abs=15)
    assert np.asarray(load_image(path, intensity_range=intensity_range))[50, :3, 0].tolist() == [255, 0, 255]


def test_intensity_range_includes_a_tiny_object_on_a_flat_background(tmp_path):
    pixels = np.full((100, 100), 7400, np.uint16)
    pixels[:2, :2] = 7600
    assert estimate_intensity_range([write_array(tmp_path / "a.png", pixels)]) == (7400, 7600)


def test_8_bit_images_have_no_intensity_range_and_ignore_one(tmp_path):
    path = write_image(tmp_path / "a.png")
    assert estimate_intensity_range([path]) is None
    assert load_image(path, intensity_range=(7400, 7600)) == load_image(path)


def test_values_outside_the_default_range_are_stretched(tmp_path):
    path = write_array(tmp_path / "kelvin.tif", np.repeat(np.float32([[280], [310]]), 4, axis=1))
    assert np.asarray(load_image(path))[:, 0, 0].tolist() == [0, 255]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_pillow_pixel_limit_is_neither_applied_nor_changed(suffix, tmp_path, monkeypatch):
    path = write_image(tmp_path / f"a{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert load_image(path).size == (96, 64)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_import_keeps_the_pillow_pixel_limit():
    code = "import lpld.data.images, PIL.Image; assert PIL.Image.MAX_IMAGE_PIXELS == 89_478_485"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_oversized_image_is_rejected_from_its_header(tmp_path):
    path = write_image(tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + content[24:29]
    write_file(path, content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(LpldError, match="limit of 250 megapixels"):
        load_image(path)


def test_find_images_skips_hidden_files_and_symlink_cycles(tmp_path):
    with pytest.raises(LpldError, match="holds no images"):
        find_images(tmp_path)
    expected = [write_image(tmp_path / name) for name in ("a/z.JPG", "b.png", "é/deep/c.tiff")]
    for name in ("._b.png", ".thumbs/b.png", "__MACOSX/b.png", "Thumbs.db", "notes.txt"):
        write_file(tmp_path / name, "not an image")
    (tmp_path / "a" / "cycle").symlink_to(tmp_path)
    assert find_images(tmp_path) == expected
    assert find_images(expected[0]) == expected[:1]


def test_scan_counts_unsupported_files(tmp_path):
    for name in ("a.HEIC", "b.heic", "clips/c.MOV"):
        write_file(tmp_path / name, "")
    with pytest.raises(LpldError, match=r"(?s)holds no images.*video files, skipped: 1"):
        scan_images(tmp_path)
    write_image(tmp_path / "d.jpg")
    assert scan_images(tmp_path).notes == [
        "images in formats that are not read, skipped: 2 (a.HEIC)",
        "video files, skipped: 1 (clips/c.MOV)",
    ]


@pytest.mark.parametrize(
    ("inputs", "derived"),
    [
        (["JPEGImages/a.jpg"], ["AnnotationsVisualization/a.jpg", "SegmentationClass/a.png"]),
        (["images/a.jpg"], ["masks/a.png", "runs/detect/predict2/a.jpg", "vis/a_pred.jpg"]),
        (["a.jpg"], ["a_json/img.png", "a_json/label_viz.png", "a_mask.png", "thumbnails/1.jpg"]),
        (["data/a.jpg"], ["analyticsData/a.tiff", "exp/results.png", "exp/train_batch0.jpg"]),
        (["images/a.jpg", "images_night/a.jpg", "val/a.jpg"], ["debug/a.jpg", "images_with_labels/a.jpg"]),
        (["ir/1.jpg", "vis/1.jpg"], []),
        (["mask/1.jpg", "no_mask/1.jpg"], []),
        (["1.jpg", "camera2/1.jpg", "face_mask.jpg", "output/2.jpg"], []),
        (["previews/a.jpg"], []),
    ],
)
def test_derived_images_are_skipped_and_counted(inputs, derived, tmp_path):
    for name in inputs + derived:
        write_file(tmp_path / name, "")
    scan = scan_images(tmp_path)
    assert get_relative_names(scan.images, tmp_path) == inputs
    expected_notes = (
        [f"previews, masks and other derived images, skipped: {len(derived)} ({derived[0]})"]
        if derived
        else []
    )
    assert scan.notes == expected_notes


def test_marked_outputs_are_skipped_unless_named(tmp_path):
    for name in ("a.jpg", "sheet.png", "rendered/b.jpg"):
        write_file(tmp_path / name, "")
    write_file(tmp_path / OUTPUT_MARKER, "sheet.png\nrendered\n")
    assert scan_images(tmp_path) == ([tmp_path / "a.jpg"], [])
    assert find_images(tmp_path / "rendered") == [tmp_path / "rendered/b.jpg"]


def test_unmarked_outputs_of_earlier_releases_are_skipped(tmp_path):
    outputs = ["1/predictions.json", "1/drawn/b.jpg", "2/check.json", "2/target-train.png"]
    outputs += ["3/run.json", "3/config.yaml", "3/wandb/media/c.png"]
    for name in outputs:
        write_file(tmp_path / "runs" / name, "")
    assert scan_images(write_file(tmp_path / "a.jpg", "").parent) == ([tmp_path / "a.jpg"], [])


def test_worker_processes_return_the_same_headers_and_errors(tmp_path, monkeypatch):
    paths = [write_image(tmp_path / f"{width}.png", size=(width, 9)) for width in range(1, 6)]
    paths[2].write_bytes(b"not an image")

    def read_all_headers():
        with headers.prefetch_headers(paths) as results:
            return list(map(str, results))

    expected = read_all_headers()
    monkeypatch.setattr(headers, "MIN_IMAGES_FOR_PROCESSES", 2)
    monkeypatch.setattr("os.cpu_count", lambda: 3)
    assert read_all_headers() == expected
    assert "3.png: cannot be read" in expected[2]
