"""Whether a folder can be written or replaced cleanly, and without harm to what it is made from."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from .documents import CheckpointError
from .folders import PathOrId, own_files

_MOST_LINKS = 64  # The system follows fewer, so a longer chain is a loop.


def work_folders(folder: Path) -> tuple[Path, Path]:
    """Where the new folder is written, and where the old one waits on a system that cannot swap the two."""
    return folder.with_name(f".{folder.name}.unfinished"), folder.with_name(f".{folder.name}.replaced")


def checked_destination(path: PathOrId, overwrite: bool, names: Iterable[str] = ()) -> Path:
    """`names` are those of files that will be written there, besides the model's own."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise CheckpointError(f"The destination must be the name of a folder; got {path!r}")
    folder = Path(os.path.realpath(Path(path).expanduser()))
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    if not nearest.is_dir():
        raise CheckpointError(f"{nearest} is a file; give the name of a folder")
    if Path.cwd().is_relative_to(folder) or os.path.ismount(folder):
        raise CheckpointError(f"{folder} is in use, and cannot be swapped for a new one; name a folder inside it")
    _check_writable(folder.parent if nearest == folder else nearest)
    if nearest == folder:
        if not overwrite and any(folder.iterdir()):
            advice = "to replace the model in it, pass overwrite=True or --overwrite"
            raise CheckpointError(f"{folder} is not empty; {advice}")
        _check_removable(folder)
        _check_room(folder, [*own_files(folder), *names])
    for leftover in work_folders(folder):
        if leftover.is_symlink() or (leftover.exists() and not leftover.is_dir()):
            raise CheckpointError(f"{leftover} is in the way of writing {folder}; move it, or write elsewhere")
        if leftover.exists():
            _check_removable(leftover)
    return folder


def _may(path: Path, mode: int) -> bool:
    return os.access(path, mode, effective_ids=os.access in os.supports_effective_ids)


def _check_writable(folder: Path, mode: int = os.W_OK | os.X_OK) -> None:
    if not _may(folder, mode):
        raise CheckpointError(f"{folder} is write-protected; change its permissions, or write elsewhere")


def _check_removable(top: Path) -> None:
    """The files that stay are linked or copied into the new folder, and then the whole old one is removed."""
    waiting = [top]
    while waiting:
        entry = waiting.pop()
        own, around = entry.lstat(), entry.parent.stat()
        if around.st_mode & stat.S_ISVTX and os.geteuid() not in (0, own.st_uid, around.st_uid):
            raise CheckpointError(f"{entry} belongs to another user, who alone can remove it; write elsewhere")
        if stat.S_ISDIR(own.st_mode):
            if os.path.ismount(entry):
                raise CheckpointError(f"{entry} is a mount point, so {top} cannot be replaced; write elsewhere")
            _check_writable(entry, os.R_OK | os.W_OK | os.X_OK)
            waiting += entry.iterdir()
        elif stat.S_ISREG(own.st_mode) and not _may(entry, os.R_OK):
            raise CheckpointError(f"{entry} cannot be read, and so cannot be kept; move it, or write elsewhere")


def _check_room(folder: Path, names: Iterable[str]) -> None:
    """A new file replaces only a file or a link, and a new folder joins only a folder."""
    for name in map(Path, names):
        for part in (name, *name.parents[:-1]):
            entry = folder / part
            if os.path.lexists(entry) and stat.S_ISDIR(entry.lstat().st_mode) == (part == name):
                raise CheckpointError(f"{entry} is in the way of the model's {name}; move it, or write elsewhere")


def check_spared(needed: Iterable[Path], destination: Path) -> None:
    """Refuse a destination that holds any of these files, or any link on the way to one."""
    # A folder is known by its inode, since a bind mount or a file system that ignores case gives it other names.
    replaced = {_inode(folder): folder for folder in (destination, *work_folders(destination)) if folder.exists()}
    for file in needed:
        for entry in _ends_and_links(file):
            for place in entry, *entry.parents:
                if os.path.lexists(place) and (folder := replaced.get(_inode(place))):
                    raise CheckpointError(
                        f"{folder} would be replaced, but is the same folder as the source's {file}, or holds it, or "
                        "a link to it leads there; write elsewhere, so that the source stays whole"
                    )


def _inode(path: Path) -> tuple[int, int]:
    status = path.lstat()
    return status.st_dev, status.st_ino


def _ends_and_links(path: Path) -> Iterator[Path]:
    """Each link that the system follows to open a path, and then what it opens. No parent of these is a link."""
    here, ahead, links = Path(), list(path.absolute().parts), 0
    while ahead and links < _MOST_LINKS:
        part = ahead.pop(0)
        if (entry := here.parent if part == ".." else here / part).is_symlink():
            yield entry
            ahead, links = [*entry.readlink().parts, *ahead], links + 1
        else:
            here = entry
    yield here
