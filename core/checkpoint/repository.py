"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from core.checkpoint.files import is_present, parse_object, read_whole
from core.errors import ArchfitError, summarize

_log = logging.getLogger("archfit")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Repository:
    """A folder."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder

    def find(self, name: str) -> Path | None:
        path = self.folder / name
        return path if is_present(path) else None

    def lacks(self, what: str) -> ArchfitError:
        return ArchfitError(f"{self.name} has no {what}")

    def read_json(self, name: str, unique_keys: bool = False) -> dict[str, Any] | None:
        path = self.find(name)
        return None if path is None else parse_object(read_whole(path), str(path), unique_keys)


class HubRepository(Repository):
    """A snapshot in the hub's cache, which files arrive in when they are first asked for.

    The hub's client is imported late, as that is slow. It passes on the errors of its HTTP
    library, which differs between its versions, so all are caught.
    """

    def __init__(self, name: str) -> None:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(name, "config.json")
            config = cached if isinstance(cached, str) else hf_hub_download(name, "config.json")
        except Exception as error:
            raise ArchfitError(
                f"the model folder {name!r} does not exist, and the hub gave no config.json "
                f"for a model of that name ({summarize(error)})"
            ) from error
        super().__init__(name, Path(config).parent)
        self._revision = self.folder.name  # so that all files belong to the config's commit
        self._failure: str | None = None
        self._reachable = True

    def find(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, name, revision=self._revision)
        if cached is not None:  # a path, or the cache's note that there is no such file
            return Path(cached) if isinstance(cached, str) else None
        if self._reachable:
            try:
                return Path(hf_hub_download(self.name, name, revision=self._revision))
            except Exception as error:
                if (status := _http_status(error)) == 404:
                    return None
                self._failure, self._reachable = summarize(error), status is not None
        if found := super().find(name):  # refuses a broken link, which the client passes over
            return found
        # Many files are optional, and a cached model must work without a network.
        _log.warning("%s", f"{self.lacks(name)}; going on as if there were none")
        return None

    def lacks(self, what: str) -> ArchfitError:
        if self._failure is None:
            return super().lacks(what)
        return super().lacks(f"{what} in the cache, and the hub failed ({self._failure})")


def _http_status(error: BaseException | None) -> int | None:
    """Of the response behind an error. A mirror's bare 404 comes wrapped in a vaguer one."""
    if error is None:
        return None
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or _http_status(error.__cause__)


def open_repository(model: str | os.PathLike[str]) -> Repository:
    """A folder if there is one of that name, else a hub model."""
    if not isinstance(model, str | os.PathLike):
        raise ArchfitError(f"model must be a folder or a hub id, not {model!r}")
    name = os.fspath(model)
    folder = Path(os.path.expanduser(name))
    if name and os.path.isdir(folder):
        return Repository(name, folder.absolute())
    if os.path.isfile(folder):
        raise ArchfitError(f"{name} is a file; give the checkpoint's folder")
    if isinstance(model, str) and _HUB_ID.fullmatch(name):
        return HubRepository(name)
    raise ArchfitError(f"the model folder {name!r} does not exist")
