"""The report on disk. docs/commands.md describes its format."""

import itertools
import json
from pathlib import Path
from typing import Any

from core.errors import ArchfitError, warn_once
from core.storage import write_whole

FORMAT_VERSION = 1

Contents = dict[str, Any]


class ReportFile:
    """A new file that is replaced whole after every result, so that no ending loses one."""

    def __init__(self, path: Path | None) -> None:
        """Create the file at once. Without a path, it gets the first name that is free."""
        numbered = (Path(f"archfit-report-{number}.json") for number in itertools.count(2))
        for self.path in (
            [path] if path else itertools.chain([Path("archfit-report.json")], numbered)
        ):
            try:
                self.path.touch(exist_ok=False)
            except OSError as error:
                if path or not isinstance(error, FileExistsError):
                    raise ArchfitError(
                        f"cannot create {self.path}: {error.strerror}; --output names another file"
                    ) from error
            else:
                break
        self.is_current = False

    def write(self, contents: Contents) -> None:
        try:
            write_whole(self.path, encode(contents).encode())
            self.is_current = True
        except OSError as error:
            warn_once(f"cannot write {self.path}: {error.strerror}")
            self.is_current = False


def encode(contents: Contents) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **contents}, indent=1) + "\n"


def read_report(path: Path) -> Contents:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ArchfitError(f"the report {path} cannot be read as JSON: {error}") from error
    match contents:
        case {"format_version": version, "checks": _} if version != FORMAT_VERSION:
            raise ArchfitError(
                f"{path} has format_version {version!r}, and this archfit reads {FORMAT_VERSION}"
            )
        case {"format_version": _, "checks": _}:
            return dict(contents)
    raise ArchfitError(f"{path} is no report; `archfit report` writes one")
