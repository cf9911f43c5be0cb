"""The demo dataset: generated street scenes, clear and foggy, written in the VOC layout."""

import hashlib
import shutil
from pathlib import Path
from random import Random

import PIL
from filelock import FileLock

from lpld.data.annotation import Box
from lpld.data.demo import fog as fog_model
from lpld.data.demo.scene import draw_scene
from lpld.data.formats.voc import format_voc
from lpld.utils.console import track_progress
from lpld.utils.errors import LpldError
from lpld.utils.files import get_cache_directory

SOURCE_IMAGES = (400, 60)  # train, test
TARGET_IMAGES = (120, 100)


def get_demo_directories() -> tuple[Path, Path]:
    """Return the clear source and the foggy target, which are generated on first use."""
    source = _get_cached_dataset("clear", *SOURCE_IMAGES, fog=False, seed=0)
    target = _get_cached_dataset("foggy", *TARGET_IMAGES, fog=True, seed=1)
    return source, target


def _get_cached_dataset(name: str, train: int, test: int, fog: bool, seed: int) -> Path:
    # The fog model is not in the cache key of the clear scenes, so changing it keeps the source.
    modules = sorted(Path(__file__).parent.glob("*.py"))
    code = [path.read_bytes() for path in modules if fog or path.stem != "fog"]
    cache_key = (code, train, test, seed, fog and fog_model.FOG_DENSITY, PIL.__version__)
    digest = hashlib.sha256(repr(cache_key).encode()).hexdigest()[:12]
    try:
        directory = get_cache_directory("demo") / f"{name}-{digest}"
        if not directory.is_dir():
            with FileLock(directory.with_suffix(".lock")):
                if not directory.is_dir():  # another process may have written it while this one waited
                    temporary_directory = directory.with_suffix(".partial")
                    shutil.rmtree(temporary_directory, ignore_errors=True)
                    write_scenes(temporary_directory, train=train, test=test, fog=fog, seed=seed)
                    temporary_directory.rename(directory)
    except OSError as error:
        raise LpldError(
            f"The demo's scenes cannot be written ({error}). "
            "Free some space, or set LPLD_CACHE to another directory."
        ) from error
    return directory


def write_scenes(directory: Path, *, train: int, test: int, fog: bool, seed: int) -> Path:
    """Write a VOC dataset. A scene's objects depend only on `seed`, its split and its index."""
    for subdirectory in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    for split, count in (("train", train), ("test", test)):
        names = [f"{split}_{index:04d}" for index in range(count)]
        for name in track_progress(names, f"Drawing {'foggy' if fog else 'clear'} {split} scenes", count):
            rng = Random(f"{seed}/{name}")
            scene = draw_scene(rng)
            image = fog_model.add_fog(scene, rng) if fog else scene.image
            image.save(directory / "JPEGImages" / f"{name}.jpg", quality=92, subsampling=0)
            boxes = [Box(class_name, *corners) for class_name, corners in scene.objects]
            (directory / "Annotations" / f"{name}.xml").write_bytes(
                format_voc(f"{name}.jpg", image.size, boxes)
            )
        (directory / "ImageSets/Main" / f"{split}.txt").write_text("".join(f"{name}\n" for name in names))
    return directory
