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
"""How long to wait for the lock.

It is held for one merge and released when its holder dies, so only a stopped process holds it this
long.
"""

_UNSAVED: dict[Path, Plans] = {}
"""Plans that could not be written, kept so that at least this process does not tune again."""


class Store:
    """One identity's file of plans. Readers take no lock, since the file is replaced whole."""

    def __init__(self, identity: Identity, kind: str) -> None:
        """`kind` is "stored" for what was tuned here, or "installed"."""
        self._identity, self._kind, self._root = identity, kind, cache_folder()
        folder = self._root / "tactics" / f"v{FORMAT_VERSION}" / identity["backend"]
        self.path: Path = folder / f"{fingerprint(identity)}.{kind}.json"
        self._lock_timeout = LOCK_SECONDS

    def read(self) -> Plans:
        plans: Plans = {}
        try:
            plans = self._load()
        except ForeignError as error:
            self._warn_of_foreign(error)
        except OSError as error:
            self._warn_of_folder(error)
        return plans | _UNSAVED.get(self.path, {})

    def add(
        self, plans: Plans, keep_stored: Callable[[Plans], bool] = lambda stored: False
    ) -> None:
        """Like `merge`, but a failure costs only a warning."""
        try:
            self.merge(plans, keep_stored)
        except ForeignError as error:
            self._warn_of_foreign(error)
        except OSError as error:
            self._warn_of_folder(error)
        else:
            return
        _UNSAVED.setdefault(self.path, {}).update(plans)

    def merge(
        self, plans: Plans, keep_stored: Callable[[Plans], bool] = lambda stored: False
    ) -> None:
        """Merge plans into the file.

        If `keep_stored` says so, the file's win where both have one.
        """
        with self._locked():
            # These were left by writers that were killed.
            for scratch in self.path.parent.glob(".*"):
                shutil.rmtree(scratch, ignore_errors=True)
            stored, unsaved = self._load(), _UNSAVED.get(self.path, {})
            merged = plans | stored | unsaved if keep_stored(stored) else stored | unsaved | plans
            write_whole(self.path, Document(self._identity, merged).encode())
            _UNSAVED.pop(self.path, None)

    def others(self) -> Iterator[tuple[Path, Document]]:
        """Yield the backend's files of this kind, of any identity."""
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
        import filelock  # Most processes write nothing.

        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path.with_name("lock"))
        try:
            with lock.acquire(self._lock_timeout, poll_interval=0.01):
                yield
        except filelock.Timeout as error:
            self._lock_timeout = 0  # Otherwise every further plan would wait as long.
            raise TimeoutError(f"another process holds {lock.lock_file}") from error

    def _warn_of_foreign(self, error: ForeignError) -> None:
        warn_once(f"{self.path} is neither used nor changed: {error}")

    def _warn_of_folder(self, error: OSError) -> None:
        warn_once(
            f"tuned plans cannot be kept in {self._root} ({error.strerror or error}); "
            "ARCHFIT_CACHE_DIR moves them"
        )
