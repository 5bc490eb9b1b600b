"""Write a command's files into a directory without replacing or removing a file that the command did not write."""

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from . import InputError
from .config import read_json


def check_directory_path(flag: str, directory: Path) -> None:
    for path in (directory, *directory.parents):
        if os.path.lexists(path) and not path.is_dir():
            raise InputError(f"{flag} {directory} is not a directory: {path} is a file")


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    """An interruption leaves the old content or the new. A hard link to the old file keeps its content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


class OutputDirectory:
    """A hidden manifest records the digest of each file written, so a file that the user has replaced is theirs.

    `is_unlisted_output(path)` recognises the files of the release that kept no manifest. It is asked only about files
    that the manifest does not list.
    """

    def __init__(self, directory: Path, command: str, is_unlisted_output: Callable[[Path], bool]) -> None:
        check_directory_path("--out", directory)
        self.directory, self.command, self.is_unlisted_output = directory, command, is_unlisted_output
        self.manifest_path = directory / f".bivwac-{command}.json"
        self.digests: dict[str, list[str]] = read_json(self.manifest_path) if self.manifest_path.exists() else {}

    def is_own_file(self, name: str) -> bool:
        path = self.directory / name
        if path.is_symlink() or not path.is_file():
            return False
        if name in self.digests:
            return compute_digest(path.read_bytes()) in self.digests[name]
        return self.is_unlisted_output(path)

    def check_writable(self, names: Iterable[str]) -> None:
        for name in names:
            path = self.directory / name
            check_directory_path("--out", path.parent)
            if os.path.lexists(path) and not self.is_own_file(name):
                reason = f"has changed since `{self.command}` wrote it" if name in self.digests else "is not its output"
                raise InputError(
                    f"`{self.command}` would overwrite {path}, which {reason}; move the file, or choose another --out"
                )

    def back_up_file(self, name: str) -> Path:
        """Rename a file to the first free numbered backup, as `mv --backup=numbered` does."""
        candidates = (self.directory / f"{name}.~{number}~" for number in itertools.count(1))
        return (self.directory / name).rename(next(path for path in candidates if not os.path.lexists(path)))

    def write_files(self, files: dict[str, bytes], obsolete_names: Iterable[str] = ()) -> None:
        """Write all of `files`, or none if one is the user's. Remove those of `obsolete_names` that are our own."""
        self.check_writable(files)
        obsolete_names = set(obsolete_names) - set(files)
        removable_names = {name for name in obsolete_names if self.is_own_file(name)}
        # Until every file is written, the old and the new content are both ours.
        for name in [*files, *removable_names]:
            path = self.directory / name
            self.digests[name] = [compute_digest(path.read_bytes())] if path.exists() else []
        new_digests = {name: [compute_digest(content)] for name, content in files.items()}
        self.write_manifest(self.digests | {name: self.digests[name] + new_digests[name] for name in files})
        for name in removable_names:
            (self.directory / name).unlink()
        for name, content in files.items():
            write_atomically(self.directory / name, content)
        kept_digests = {name: digests for name, digests in self.digests.items() if name not in obsolete_names}
        self.write_manifest(kept_digests | new_digests)

    def write_manifest(self, digests: dict[str, list[str]]) -> None:
        self.digests = digests
        write_atomically(self.manifest_path, json.dumps(digests, indent=1, sort_keys=True).encode())
