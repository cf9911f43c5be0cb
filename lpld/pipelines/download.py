"""`lpld download`: downloads and unpacks the benchmark datasets that need no registration."""

from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from lpld.config.download import DownloadConfig
from lpld.data.benchmarks import archives
from lpld.data.benchmarks.download import InvalidArchiveError, download_file, unpack_directory, verify_md5
from lpld.data.benchmarks.locator import get_voc_list_path
from lpld.utils.console import print_message
from lpld.utils.errors import LpldError

DOWNLOAD_DIRECTORY = ".downloads"  # below data_root; holds the archives until they are unpacked
VOC_URL = "https://thor.robots.ox.ac.uk/pascal/VOC"
ART_URL = "http://www.hal.t.u-tokyo.ac.jp/~inoue/projects/cross_domain_detection/datasets"
VOC_TERMS = (
    "Pascal VOC is by Everingham et al. Its images come from Flickr, whose terms of use apply to them. "
    f"See {archives.VOC.site}"
)
ART_TERMS = (
    "Clipart1k, Watercolor2k and Comic2k are by Inoue et al. (CVPR 2018), for education and research only. "
    f"The authors do not hold the copyright to the images. See {archives.ART['clipart'].site}"
)


class RemoteArchive(NamedTuple):
    url: str
    directory: str  # its path in the archive, and below data_root
    terms: str
    md5: str | None = None  # a zip file has a CRC for each member instead


REMOTE_ARCHIVES = {
    "voc2007": RemoteArchive(
        f"{VOC_URL}/voc2007/VOCtrainval_06-Nov-2007.tar",
        "VOCdevkit/VOC2007",
        VOC_TERMS,
        "c52e279531787c972589f7e41ab4ae64",
    ),
    "voc2012": RemoteArchive(
        f"{VOC_URL}/voc2012/VOCtrainval_11-May-2012.tar",
        "VOCdevkit/VOC2012",
        VOC_TERMS,
        "6cd6e144f989b92b3379bac3b3de84fd",
    ),
    **{style: RemoteArchive(f"{ART_URL}/{style}.zip", style, ART_TERMS) for style in archives.ART},
}
DATASET_GROUPS = {"voc": ("voc2007", "voc2012")}


def run_download(config: DownloadConfig) -> int:
    """Download each dataset that is not there yet. One failure does not stop the others."""
    names = [name for dataset in config.datasets for name in DATASET_GROUPS.get(dataset, (dataset,))]
    remote_archives = [REMOTE_ARCHIVES[name] for name in dict.fromkeys(names)]
    for terms in dict.fromkeys(archive.terms for archive in remote_archives):
        print_message(f"Terms: {terms}")

    download_directory = config.out / DOWNLOAD_DIRECTORY
    download_directory.mkdir(parents=True, exist_ok=True)
    errors = []
    with FileLock(download_directory / "lock"):
        for archive in remote_archives:
            try:
                _install_archive(archive, config.out, config.mirror)
            except LpldError as error:
                errors.append(str(error))
    if errors:
        raise LpldError("\n".join(errors))
    return 0


def _install_archive(archive: RemoteArchive, data_root: Path, mirror: str | None) -> None:
    destination = data_root / archive.directory
    if destination.exists():
        if (
            not get_voc_list_path(destination, "train").is_file()
            and not get_voc_list_path(destination, "trainval").is_file()
        ):
            raise LpldError(
                f"{destination}: exists without a training list, and is not overwritten. Move it away."
            )
        print_message(f"{destination}: is there already.")
        return
    file_name = archive.url.rpartition("/")[2]
    url = f"{mirror.rstrip('/')}/{file_name}" if mirror else archive.url
    path = data_root / DOWNLOAD_DIRECTORY / file_name
    print_message(f"Downloading {url}")
    download_file(url, path)
    try:
        if archive.md5:
            verify_md5(path, archive.md5)
        unpack_directory(path, archive.directory, destination)
    except InvalidArchiveError as error:
        path.unlink()
        raise LpldError(
            f"{url}: is not the expected archive ({error}), so the download was deleted. "
            "Run the command again, or set mirror=URL."
        ) from error
    path.unlink()
    print_message(f"Unpacked: {destination}")
