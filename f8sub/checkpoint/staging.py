"""Writing a folder so that it appears whole or not at all."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .destinations import checked_destination, work_folders
from .documents import CheckpointError
from .folders import CONFIG_FILE, TOKENIZER_FILES, PathOrId, own_files

_AT_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


@contextmanager
def staged(path: PathOrId, overwrite: bool, names: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder beside `path` that takes its place at the end. What else `path` held stays in it."""
    folder = checked_destination(path, overwrite, names)
    stage, aside = work_folders(folder)
    try:
        stage.mkdir(parents=True, exist_ok=True)
        with _locked(stage):
            try:
                _recover(folder, stage, aside)
                checked_destination(folder, overwrite)
                yield stage
                _flush(stage)
                written = [str(file.relative_to(stage)) for file in stage.rglob("*") if file.is_file()]
                _publish(stage, checked_destination(folder, overwrite, written), aside)
            finally:
                shutil.rmtree(stage, ignore_errors=True)
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror or error
        raise OSError(error.errno, f"Cannot write {folder}, which is unchanged. {cause}") from error


@contextmanager
def _locked(stage: Path) -> Iterator[None]:
    """A killed writer's lock ends with it, which tells its leftovers from the work of one that is running."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(stage, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"Another process is writing {stage}; wait for it, or write elsewhere") from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield
    finally:
        os.close(descriptor)


def _recover(folder: Path, stage: Path, aside: Path) -> None:
    if aside.exists() and not folder.exists():
        aside.rename(folder)
    shutil.rmtree(aside, ignore_errors=True)
    for leftover in stage.iterdir():
        shutil.rmtree(leftover) if leftover.is_dir() and not leftover.is_symlink() else leftover.unlink()


def _flush(stage: Path) -> None:
    """A full disk may show only here."""
    for file in stage.rglob("*"):
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())


def _publish(stage: Path, folder: Path, aside: Path) -> None:
    if not folder.exists():
        stage.rename(folder)
        return
    _keep_other_files(folder, stage)
    if not _exchange(stage, folder):
        folder.rename(aside)
        try:
            stage.rename(folder)
        except BaseException:
            aside.rename(folder)
            raise
        shutil.rmtree(aside, ignore_errors=True)


def _keep_other_files(old: Path, new: Path) -> None:
    """Every file stays but the old model's own. Its tokenizer stays only if the new model brings none."""
    stale = own_files(old)
    if (old / CONFIG_FILE).exists() and any((new / name).exists() for name in TOKENIZER_FILES):
        stale |= set(TOKENIZER_FILES)

    def left_behind(parent: str, names: list[str]) -> list[str]:
        paths = {name: Path(parent, name).relative_to(old).as_posix() for name in names}
        return [name for name, path in paths.items() if path in stale or (new / path).is_file()]

    def link(source: str, target: str) -> None:
        with suppress(OSError):
            return os.link(source, target)
        shutil.copy2(source, target)

    shutil.copytree(old, new, symlinks=True, ignore=left_behind, copy_function=link, dirs_exist_ok=True)


def _exchange(first: Path, second: Path) -> bool:
    """The folders swap places in one step. The result is False where the system cannot do that."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here = _AT_CURRENT_FOLDER
    return rename is not None and rename(here, bytes(first), here, bytes(second), _RENAME_EXCHANGE) == 0
