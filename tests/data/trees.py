"""Miniature copies of the benchmarks' downloads, as they unpack into one directory."""

from tests.data.writers import (
    build_bdd_frame,
    format_kitti,
    format_voc_xml,
    write_file,
    write_image,
    write_json,
    write_mask,
    write_voc,
)

BENCHMARKS = (
    "city2foggy",
    "kitti2city",
    "sim2city",
    "voc2clipart",
    "voc2watercolor",
    "voc2comic",
    "city2bdd",
)
TRAIN_IMAGES = 4
TEST_IMAGES = 2
FOG_LEVELS = ("0.005", "0.01", "0.02")


def write_benchmark(benchmark_name, root):
    for name in benchmark_name.split("2"):
        BUILDERS[name](root)


def create_objects(index, *names):
    """Return up to three objects side by side, at positions that depend on the image `index`."""
    return [
        (name, 2 + 31 * column, 4 + index, 30 + 31 * column, 40 + 2 * index)
        for column, name in enumerate(names)
    ]


def create_scenes(pattern, count, *names):
    return {pattern.format(index): create_objects(index, *names) for index in range(count)}


def write_cityscapes(root, foggy=False):
    splits = {"train": ("aachen", TRAIN_IMAGES), "val": ("lindau", TEST_IMAGES), "test": ("berlin", 1)}
    for split, (city, count) in splits.items():
        for scene, objects in create_scenes(
            city + "_{:06}_000019", count, "person", "car", "cargroup"
        ).items():
            labelled = [] if split == "test" else objects
            write_mask(root / "gtFine" / split / city / f"{scene}_gtFine_instanceIds.png", labelled)
            write_image(root / "gtFine" / split / city / f"{scene}_gtFine_color.png")
            directory = root / ("leftImg8bit_foggy" if foggy else "leftImg8bit") / split / city
            for suffix in [f"_foggy_beta_{level}" for level in FOG_LEVELS] if foggy else [""]:
                write_image(directory / f"{scene}_leftImg8bit{suffix}.png", objects)


def write_converted_cityscapes(root):
    lists = {}
    for split, city, count in (("train", "aachen", TRAIN_IMAGES), ("test", "lindau", TEST_IMAGES)):
        scene = city + "_{:06}_000019_leftImg8bit"
        lists[f"{split}_s"] = create_scenes(f"source_{scene}", count, "person", "car", "car")
        lists[f"{split}_t"] = create_scenes(f"target_{scene}_foggy_beta_0.02", count, "person", "car", "car")
    return write_voc(root / "VOC2007", lists)


def write_kitti(root):
    for name, objects in create_scenes("{:06}", TRAIN_IMAGES, "Pedestrian", "Car", "DontCare").items():
        write_image(root / "training" / "image_2" / f"{name}.png", objects)
        write_file(root / "training" / "label_2" / f"{name}.txt", format_kitti(objects))
    write_image(root / "testing" / "image_2" / "000000.png")


def write_sim10k(root):
    for name, objects in create_scenes("338{:04}", TRAIN_IMAGES, "motorbike", "car").items():
        write_image(root / "VOC2012" / "JPEGImages" / f"{name}.jpg", objects)
        write_file(root / "VOC2012" / "Annotations" / f"{name}.xml", format_voc_xml(objects))


def write_pascal_voc(root):
    names = "person", "car", "sofa"
    for year, pattern in (("VOC2007", "{:06}"), ("VOC2012", "2008_{:06}")):
        write_voc(root / "VOCdevkit" / year, {"trainval": create_scenes(pattern, TRAIN_IMAGES // 2, *names)})


def write_art(root, style):
    splits = {
        "train": create_scenes("10{}", TRAIN_IMAGES, "person", "car"),
        "test": create_scenes("20{}", TEST_IMAGES, "person", "car"),
    }
    if style != "clipart":
        splits["extra"] = {"300": [("person", 0, 0, 1, 1)]}
    write_voc(root / style, splits)


def write_bdd100k(root):
    for split, count in (("train", TRAIN_IMAGES), ("val", TEST_IMAGES)):
        by_day = create_scenes(split + "{}-day.jpg", count, "pedestrian", "car", "train")
        by_night = create_scenes(split + "{}-night.jpg", 1, "car")
        frames = [build_bdd_frame(*item) for item in by_day.items()]
        frames += [build_bdd_frame(*item, "night") for item in by_night.items()]
        write_json(root / "bdd100k" / "labels" / "det_20" / f"det_{split}.json", frames)
        for name, objects in (by_day | by_night).items():
            write_image(root / "bdd100k" / "images" / "100k" / split / name, objects)


BUILDERS = {
    "city": write_cityscapes,
    "foggy": lambda root: write_cityscapes(root, foggy=True),
    "kitti": write_kitti,
    "sim": write_sim10k,
    "voc": write_pascal_voc,
    "clipart": lambda root: write_art(root, "clipart"),
    "watercolor": lambda root: write_art(root, "watercolor"),
    "comic": lambda root: write_art(root, "comic"),
    "bdd": write_bdd100k,
}
