"""Finds image files and decodes them to 8-bit RGB."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import RLock
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, features
from PIL.ImageFile import ImageFile

from lpld.data.discovery.derived import find_derived_images
from lpld.data.discovery.files import list_files
from lpld.data.paths import get_relative_parts
from lpld.utils.errors import ImageReadError, LpldError

IntensityRange = tuple[float, float]  # the raw values that map to 0 and 255

HAS_AVIF = "avif" in features.get_supported_modules()
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", *(["AVIF"] if HAS_AVIF else []))
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".pgm", ".ppm"}
    | ({".avif"} if HAS_AVIF else set())
)
UNSUPPORTED_SUFFIXES = {
    "images in formats that are not read": frozenset(
        {".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".exr"}
        - IMAGE_SUFFIXES
    ),
    "video files": frozenset(
        {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv", ".flv", ".3gp"}
    ),
}
FORMAT_NAMES = "JPEG, PNG, TIFF, WebP, BMP or GIF"
MAX_PIXELS = 250_000_000  # phone cameras reach 200 megapixels

RANGE_SAMPLE_IMAGES = 64
RANGE_SAMPLE_SIDE = 256  # at most this many rows and columns of an image are sampled
RANGE_PERCENTILES = (0.5, 99.5)
UINT16_MAX = 65535

END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND"}
EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_pillow_limit_lock = RLock()


class ImageHeader(NamedTuple):
    stored_size: tuple[int, int]  # width, height
    orientation: int  # EXIF: 1 is upright; 5 to 8 swap width and height

    @property
    def upright_size(self) -> tuple[int, int]:
        return self.stored_size[::-1] if self.orientation > 4 else self.stored_size


class ImageScan(NamedTuple):
    images: list[Path]
    notes: list[str]  # one line for each kind of skipped file, with the count and an example


def find_images(path: Path) -> list[Path]:
    """Return the file `path`, or the sorted input images below the directory `path`."""
    return scan_images(path).images


def scan_images(path: Path) -> ImageScan:
    """Like `find_images`, with notes on the previews, videos and unsupported images that were skipped."""
    if path.is_file():
        return ImageScan([path], [])
    scan = select_images(list_files(path), path)
    if not scan.images:
        raise create_no_images_error(path, scan.notes)
    return scan


def select_images(files: Iterable[Path], root: Path) -> ImageScan:
    """Select the input images among `files`, which are below `root`."""
    images = []
    skipped: dict[str, list[Path]] = {kind: [] for kind in UNSUPPORTED_SUFFIXES}
    unsupported_kinds = {
        suffix: kind for kind, suffixes in UNSUPPORTED_SUFFIXES.items() for suffix in suffixes
    }
    for file in files:
        suffix = file.suffix.lower()
        if suffix in IMAGE_SUFFIXES:
            images.append(file)
        elif suffix in unsupported_kinds:
            skipped[unsupported_kinds[suffix]].append(file)
    if derived := find_derived_images(images, root):
        skipped["previews, masks and other derived images"] = [image for image in images if image in derived]
        images = [image for image in images if image not in derived]
    notes = [
        f"{kind}, skipped: {len(paths):,} ({'/'.join(get_relative_parts(paths[0], root))})"
        for kind, paths in skipped.items()
        if paths
    ]
    return ImageScan(images, notes)


def create_no_images_error(directory: Path, notes: Sequence[str]) -> LpldError:
    message = f"{directory}: holds no images. Give a directory of {FORMAT_NAMES} files."
    return LpldError("\n  ".join([message, *notes]))


def load_image(
    path: Path, upright: bool = True, intensity_range: IntensityRange | None = None
) -> Image.Image:
    """Decode an image to 8-bit RGB.

    Args:
        upright: Whether to apply the EXIF orientation.
        intensity_range: The values of a 16-bit, 32-bit or floating-point grayscale image that map to 0 and
            255. The default is 0 to 65535, or 0 to 1 for floating point. 8-bit images ignore it.
    """
    with open_image(path) as image:
        transposition = EXIF_TRANSPOSITIONS.get(_get_orientation(image)) if upright else None
        image.load()
        rgb = convert_to_rgb(image, intensity_range)
        return rgb if transposition is None else rgb.transpose(transposition)


def read_header(path: Path) -> ImageHeader:
    """Read the size and orientation. The pixels are decoded only if the file may be truncated."""
    with open_image(path) as image:
        header = ImageHeader(image.size, _get_orientation(image))
        if _may_be_truncated(image):
            image.load()
        return header


def estimate_intensity_range(paths: Sequence[Path]) -> IntensityRange | None:
    """Return one `intensity_range` for a dataset, or None if its images have 8 bits per channel.

    The result is deterministic: RANGE_PERCENTILES of up to RANGE_SAMPLE_IMAGES evenly spaced images.
    Unreadable images are ignored here, and reported by the code that loads them.
    """
    sample_count = min(len(paths), RANGE_SAMPLE_IMAGES)
    samples = []
    for index in range(sample_count):
        with suppress(LpldError), open_image(paths[index * len(paths) // sample_count]) as image:
            if _has_high_bit_depth(image):
                samples.append(_sample_pixels(np.asarray(image, np.float32)))
    return _compute_robust_range(np.concatenate(samples)) if samples else None


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile]:
    """Open an image lazily. Any decoding error inside the block becomes an LpldError that names the file."""
    try:
        with path.open("rb") as file, ExitStack() as stack:
            try:
                image = stack.enter_context(_identify_image(file))
            except Image.DecompressionBombError:
                stack.enter_context(_raise_pillow_limit())
                image = stack.enter_context(_identify_image(file))
            if image.width * image.height > MAX_PIXELS:
                raise ImageReadError(
                    f"{path}: {image.width} × {image.height} pixels exceed the limit of "
                    f"{MAX_PIXELS // 10**6} megapixels. Downscale the image or split it into tiles.",
                    path,
                )
            yield image
    except LpldError:
        raise
    except Exception as error:  # Pillow's decoders raise many types on corrupt files
        cause = getattr(error, "strerror", None) or error
        message = f"{path}: cannot be read as an image ({cause}). Replace or remove it."
        raise ImageReadError(message, path) from error


def _identify_image(file: IO[bytes]) -> ImageFile:
    """`Image.open` without its process-wide pixel limit, which is below MAX_PIXELS."""
    Image.init()
    file.seek(0)
    prefix = file.read(16)
    file.seek(0)
    for name in PILLOW_FORMATS:
        create_image, accepts_prefix = Image.OPEN[name]
        if accepts_prefix and accepts_prefix(prefix) is True:
            return create_image(file, "")
    raise ValueError(f"not a {FORMAT_NAMES} file")


@contextmanager
def _raise_pillow_limit() -> Iterator[None]:
    """Some decoders check Pillow's limit themselves, so it is raised while such a file is open."""
    with _pillow_limit_lock:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _get_orientation(image: Image.Image) -> int:
    # getexif() decodes a PNG that has no EXIF chunk, and Pillow itself transposes TIFF files.
    if "exif" not in image.info:
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, OSError):  # viewers also ignore corrupt EXIF data
        return 1
    return orientation if orientation in EXIF_TRANSPOSITIONS else 1


def _may_be_truncated(image: ImageFile) -> bool:
    if image.format not in END_MARKERS:
        return image.format != "WEBP"  # a truncated WebP file fails to open
    assert image.fp is not None
    image.fp.seek(-12, os.SEEK_END)
    return END_MARKERS[image.format] not in image.fp.read()


def _has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def convert_to_rgb(image: Image.Image, intensity_range: IntensityRange | None) -> Image.Image:
    """Convert any Pillow mode to 8-bit RGB. See `load_image` for `intensity_range`."""
    if _has_high_bit_depth(image):
        pixels = np.asarray(image, np.float32)
        low, high = intensity_range or _get_default_range(pixels, 1 if image.mode == "F" else UINT16_MAX)
        levels = np.nan_to_num((pixels.clip(low, high) - low) * (255 / (high - low)))
        image = Image.fromarray(np.rint(levels).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _get_default_range(pixels: NDArray[np.float32], nominal_max: int) -> IntensityRange:
    if 0 <= pixels.min() <= pixels.max() <= nominal_max:
        return 0, nominal_max
    return _compute_robust_range(_sample_pixels(pixels))


def _sample_pixels(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    row_step, column_step = (-(-side // RANGE_SAMPLE_SIDE) for side in pixels.shape)
    return pixels[::row_step, ::column_step].flatten()


def _compute_robust_range(values: NDArray[np.float32]) -> IntensityRange:
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0, 1
    valid = finite[(finite != 0) & (finite != UINT16_MAX)]  # padding, dead pixels and saturated pixels
    for candidates, percentiles in ((valid, RANGE_PERCENTILES), (valid, (0, 100)), (finite, (0, 100))):
        low, high = np.percentile(candidates, percentiles) if candidates.size else (0, 0)
        if low < high:
            return float(low), float(high)
    return float(finite[0]) - 1, float(finite[0]) + 1
