"""Downloads from the Hugging Face Hub, through its cache. Only weights and configs are fetched."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lpld.utils.errors import LpldError

HUB_SCHEME = "hf://"
HUB_URL = re.compile(
    r"hf://(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>refs/pr/\d+|[^/]+))?(/(?P<filename>[^@]+))?"
)


@dataclass(frozen=True)
class HubLocation:
    url: str
    repository: str
    revision: str | None
    filename: str | None

    @classmethod
    def from_url(cls, url: str) -> Self:
        match = HUB_URL.fullmatch(url.rstrip("/"))
        if match is None:
            raise LpldError(f"{url}: names no repository. Write hf://OWNER/NAME[@REVISION][/FILE].")
        return cls(url, match["repository"], match["revision"], match["filename"])

    def download_first(self, filenames: Iterable[str]) -> Path | None:
        """The cached copy of the first of `filenames` that the repository has, or None if it has none."""
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        for filename in filenames:
            try:
                return Path(hf_hub_download(self.repository, filename, revision=self.revision))
            except errors.RemoteEntryNotFoundError:
                continue
            except errors.LocalEntryNotFoundError as error:
                # Offline, the cache still records which files the repository lacks.
                if try_to_load_from_cache(self.repository, filename, revision=self.revision) is None:
                    remedy = "Check the name, the revision, the connection and HF_HUB_OFFLINE"
                    raise self._create_error(error, remedy) from error
            except errors.RevisionNotFoundError as error:
                raise self._create_error(error, "Give a branch, tag or commit after the @") from error
            except OverflowError as error:
                remedy = (
                    "Set HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT to at most a few hundred seconds"
                )
                raise self._create_error(error, remedy) from error
            except Exception as error:  # the client also raises the errors of its HTTP and storage libraries
                remedy = "Check the name and the connection; a private or gated repository needs HF_TOKEN"
                raise self._create_error(error, remedy) from error
        return None

    def _create_error(self, error: Exception, remedy: str) -> LpldError:
        cause = " ".join(str(error).split()) or type(error).__name__
        return LpldError(f"{self.url}: could not be downloaded ({cause}).\n{remedy}.")
