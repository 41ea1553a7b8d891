"""Writing a file so that a crash or a full disk leaves the previous one whole.

A write has a scratch folder of its own, since safetensors makes a further file beside the one that
it is given. The writer holds a lock in that folder, and the system drops a killed writer's lock. So
a later write can tell the folders that were abandoned from those that are in use.
"""

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_PREFIX, _LOCK = ".optiframe-scratch-", "lock"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path to write; on success it takes the place and mode of `path`."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    _remove_abandoned(target.parent)
    with _scratch_folder(target.parent) as folder:
        scratch = folder / f"new{target.suffix}"
        scratch.touch()
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.chmod(mode)
        scratch.replace(target)


@contextlib.contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    while True:  # Until the lock is held, another writer may take the folder for abandoned.
        folder = parent / f"{_PREFIX}{secrets.token_hex(8)}"
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir(0o700)
            try:
                _take(stack.enter_context((folder / _LOCK).open("xb")))
            except (FileNotFoundError, FileExistsError, BlockingIOError):
                continue
            if (folder / _LOCK).exists():
                yield folder
                return


def _remove_abandoned(parent: Path) -> None:
    """Remove every abandoned scratch folder, since a run's checkpoints have many names."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # It is in use, or gone, or another user's.
            if sys.platform == "win32":  # Windows cannot remove a lock file that is open.
                (folder / _LOCK).unlink()
                shutil.rmtree(folder)
                continue
            with (folder / _LOCK).open("ab") as lock:
                if _take(lock):
                    shutil.rmtree(folder)


def _take(lock: BinaryIO) -> bool:
    """Take the lock, or return False if the file system has no locks.

    Raises `BlockingIOError` if another writer holds it.
    """
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
