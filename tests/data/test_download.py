import hashlib
import io
import shutil
import tarfile
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest

from lpld.config.dataset import DatasetConfig
from lpld.config.download import DownloadConfig
from lpld.data.datasets import open_source, open_target
from lpld.pipelines import download
from lpld.utils.errors import LpldError
from tests.data import trees
from tests.data.writers import write_file

VOC2012_FILE = "VOCtrainval_11-May-2012.tar"


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        content = server.files.get(self.path.removeprefix("/"))
        server.range_headers.append(self.headers["Range"])
        offset = int(self.headers["Range"][6:-1]) if self.headers["Range"] and server.supports_ranges else 0
        if content is None or offset >= len(content):
            self.send_error(404 if content is None else 416)
            return
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", str(len(content) - offset))
        self.end_headers()
        self.wfile.write(content[offset : server.disconnect_after])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server with miniature archives. It also replaces the default URLs."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    source = tmp_path / "source"
    trees.write_pascal_voc(source)
    trees.write_art(source, "clipart")
    with HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {}
        server.range_headers = []
        server.supports_ranges = True
        server.disconnect_after = None
        for name, archive in download.REMOTE_ARCHIVES.items():
            file_name = archive.url.rpartition("/")[2]
            md5 = None
            if (source / archive.directory).exists():
                path = shutil.make_archive(tmp_path / name, file_name[-3:], source, archive.directory)
                server.files[file_name] = Path(path).read_bytes()
                md5 = archive.md5 and hashlib.md5(server.files[file_name]).hexdigest()
            local_archive = archive._replace(url=f"{server.url}/missing/{file_name}", md5=md5)
            monkeypatch.setitem(download.REMOTE_ARCHIVES, name, local_archive)
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def download_datasets(server, data_root, datasets):
    return download.run_download(DownloadConfig(datasets=datasets, data_root=data_root, mirror=server.url))


def list_relative_files(root):
    return sorted(
        path.relative_to(root).as_posix()
        for path in root.rglob("*")
        if path.is_file() and path.name != "lock"
    )


def test_downloaded_benchmark_opens_and_is_not_downloaded_twice(server, tmp_path, capsys):
    data_root = tmp_path / "data"
    for _ in range(2):
        assert download_datasets(server, data_root, ["voc", "clipart"]) == 0
    assert server.range_headers == [None] * 3
    assert list_relative_files(data_root) == list_relative_files(tmp_path / "source")
    config = DatasetConfig(name="voc2clipart")
    assert len(open_source(config, data_root).train().samples) == trees.TRAIN_IMAGES
    assert len(open_target(config, data_root).test().samples) == trees.TEST_IMAGES
    output = capsys.readouterr().out
    assert output.index("Flickr") < output.index("education and research only") < output.index("Downloading")


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_resumes(supports_ranges, server, tmp_path):
    server.supports_ranges = supports_ranges
    server.disconnect_after = 1000
    with pytest.raises(LpldError, match=r"closed after 1,000 of .* again to resume"):
        download_datasets(server, tmp_path / "data", "voc2012")
    assert not (tmp_path / "data/VOCdevkit").exists()
    server.disconnect_after = None
    download_datasets(server, tmp_path / "data", "voc2012")
    assert server.range_headers == [None, "bytes=1000-"]
    assert list_relative_files(tmp_path / "data/VOCdevkit/VOC2012") == list_relative_files(
        tmp_path / "source/VOCdevkit/VOC2012"
    )


def test_complete_archive_is_unpacked_without_another_transfer(server, tmp_path):
    write_file(tmp_path / "data/.downloads/clipart.zip", server.files["clipart.zip"])
    server.disconnect_after = 0
    download_datasets(server, tmp_path / "data", "clipart")
    assert (tmp_path / "data/clipart/JPEGImages/100.jpg").is_file()


def test_failed_download_does_not_stop_the_others(server, tmp_path):
    with pytest.raises(LpldError, match=r"comic\.zip: cannot be downloaded .*404"):
        download_datasets(server, tmp_path / "data", ["comic", "clipart"])
    assert (tmp_path / "data/clipart").is_dir()


@pytest.mark.parametrize(
    ("dataset", "file_name", "cause"),
    [("voc2012", VOC2012_FILE, "MD5"), ("clipart", "clipart.zip", "not a zip file")],
)
def test_invalid_archive_is_deleted(dataset, file_name, cause, server, tmp_path):
    server.files[file_name] = b"<html>Moved</html>"
    with pytest.raises(LpldError, match=rf"is not the expected archive .*{cause}"):
        download_datasets(server, tmp_path / "data", dataset)
    assert list_relative_files(tmp_path / "data") == []


@pytest.mark.parametrize(
    ("name", "member_type"), [("../../../escaped", tarfile.REGTYPE), ("VOCdevkit/VOC2012", tarfile.SYMTYPE)]
)
def test_tar_members_cannot_leave_the_destination(name, member_type, server, tmp_path, monkeypatch):
    info = tarfile.TarInfo(name)
    info.type = member_type
    info.linkname = str(tmp_path / "source")
    server.files[VOC2012_FILE] = info.tobuf() + bytes(1024)
    monkeypatch.setitem(
        download.REMOTE_ARCHIVES, "voc2012", download.REMOTE_ARCHIVES["voc2012"]._replace(md5=None)
    )
    with pytest.raises(LpldError, match="cannot be unpacked"):
        download_datasets(server, tmp_path / "data", "voc2012")
    assert not list(tmp_path.rglob("escaped")) and not (tmp_path / "data/VOCdevkit/VOC2012").exists()


def test_zip_members_cannot_leave_the_destination(server, tmp_path):
    content = io.BytesIO(server.files["clipart.zip"])
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr("../../escaped", "text")
    server.files["clipart.zip"] = content.getvalue()
    download_datasets(server, tmp_path / "data", "clipart")
    assert not list(tmp_path.rglob("escaped"))


def test_existing_directory_is_not_overwritten(server, tmp_path):
    write_file(tmp_path / "data/clipart/mine.jpg", "")
    with pytest.raises(LpldError, match="is not overwritten"):
        download_datasets(server, tmp_path / "data", "clipart")
    assert (list_relative_files(tmp_path / "data"), server.range_headers) == (["clipart/mine.jpg"], [])


def test_download_command_unpacks_in_lpld_data(server, run_cli, tmp_path, monkeypatch, capsys):
    assert run_cli("download", "datasets=clipart", f"mirror={server.url}") == 1
    assert "data_root=DIR" in capsys.readouterr().err
    monkeypatch.setenv("LPLD_DATA", str(tmp_path / "data"))
    assert run_cli("download", "datasets=[voc2012,clipart]", f"mirror={server.url}") == 0
    assert run_cli("check", "dataset=voc2clipart", f"out={tmp_path / 'check'}") == 0
