"""The plans of one identity on disk, shared by any number of processes."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from core.errors import warn_once
from core.storage import cache_folder, write_whole
from core.tuning.document import (
    FORMAT_VERSION,
    DamagedError,
    Document,
    ForeignError,
    Identity,
    Plans,
    differences,
    fingerprint,
)

LOCK_SECONDS = 10.0
"""A lock is held for one merge and dies with its holder, so only a stopped one takes this long."""

_UNSAVED: dict[Path, Plans] = {}
"""What could not be written, so that this process at least does not tune it again."""


class Store:
    """Readers take no lock, since the file is replaced whole."""

    def __init__(self, identity: Identity, kind: str) -> None:
        """`kind` is "stored" for what was tuned here, or "installed"."""
        self._identity, self._kind, self._root = identity, kind, cache_folder()
        folder = self._root / "tactics" / f"v{FORMAT_VERSION}" / identity["backend"]
        self.path: Path = folder / f"{fingerprint(identity)}.{kind}.json"
        self._patience = LOCK_SECONDS

    def read(self) -> Plans:
        plans: Plans = {}
        try:
            plans = self._load()
        except ForeignError as error:
            self._warn_of_foreign(error)
        except OSError as error:
            self._warn_of_folder(error)
        return plans | _UNSAVED.get(self.path, {})

    def add(self, plans: Plans, stays: Callable[[Plans], bool] = lambda stored: False) -> None:
        """Like `merge`, but a failure costs only a warning."""
        try:
            self.merge(plans, stays)
        except ForeignError as error:
            self._warn_of_foreign(error)
        except OSError as error:
            self._warn_of_folder(error)
        else:
            return
        _UNSAVED.setdefault(self.path, {}).update(plans)

    def merge(self, plans: Plans, stays: Callable[[Plans], bool] = lambda stored: False) -> None:
        """Add to what the file holds by now. If that `stays`, it wins where both have a plan."""
        with self._locked():
            for scratch in self.path.parent.glob(".*"):  # of writers that were killed
                shutil.rmtree(scratch, ignore_errors=True)
            stored, unsaved = self._load(), _UNSAVED.get(self.path, {})
            merged = plans | stored | unsaved if stays(stored) else stored | unsaved | plans
            write_whole(self.path, Document(self._identity, merged).encode())
            _UNSAVED.pop(self.path, None)

    def others(self) -> Iterator[tuple[Path, Document]]:
        """The backend's files of this kind, for whatever identity."""
        with contextlib.suppress(OSError):
            for path in sorted(self.path.parent.glob(f"*.{self._kind}.json")):
                with contextlib.suppress(OSError, DamagedError, ForeignError):
                    yield path, Document.decode(path.read_bytes())

    def _load(self) -> Plans:
        try:
            document = Document.decode(self.path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except DamagedError as error:
            warn_once(f"{self.path} is ignored, and new plans will replace it: {error}")
            return {}
        if found := differences(document.identity, self._identity):
            raise ForeignError(f"it is for another configuration: {'; '.join(found.values())}")
        return document.plans

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        import filelock  # late, as most processes write nothing

        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path.with_name("lock"))
        try:
            with lock.acquire(self._patience, poll_interval=0.01):
                yield
        except filelock.Timeout as error:
            self._patience = 0  # or every further plan would wait as long
            raise TimeoutError(f"another process holds {lock.lock_file}") from error

    def _warn_of_foreign(self, error: ForeignError) -> None:
        warn_once(f"{self.path} is neither used nor changed: {error}")

    def _warn_of_folder(self, error: OSError) -> None:
        warn_once(
            f"tuned plans cannot be kept in {self._root} ({error.strerror or error}); "
            "ARCHFIT_CACHE_DIR moves them"
        )
