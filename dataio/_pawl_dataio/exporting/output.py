"""Writes an export atomically, and overwrites nothing without `--force`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from _pawl_core import PawlError, fsync


@contextmanager
def atomic_output(path: Path, *, force: bool, folder_of: Collection[str] = ()) -> Iterator[Path]:
    """Yields a temporary path that then replaces `path`: for a file, or for a folder of the files in `folder_of`."""
    try:
        _check(path, force, folder_of)
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".pawl-export-", dir=target.parent) as scratch:
            yield (new := Path(scratch, "new"))
            fsync(*(new.iterdir() if folder_of else [new]))
            _check(path, force, folder_of)
            if target.is_dir():
                target.rename(Path(scratch, "old"))
            new.replace(target)
    except OSError as error:
        raise PawlError(f"cannot write {path}: {error.strerror}") from error


def _check(path: Path, force: bool, folder_of: Collection[str]) -> None:
    if not path.exists():
        return
    if not (path.is_dir() if folder_of else path.is_file()):
        raise PawlError(f"{path} exists, and is not a {'folder' if folder_of else 'plain file'}")
    held = {each.name for each in path.iterdir()} if folder_of else {path.name}
    if folder_of and held - set(folder_of):
        raise PawlError(f"{path} holds other files than an adapter's; name a new folder")
    if held and not force:
        raise PawlError(f"{path} exists; give --force to replace it")
