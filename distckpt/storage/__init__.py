"""Places that hold files: local directories and fsspec URLs, behind one interface."""

from distckpt.storage.base import MissingFileError, Storage, StorageFullError
from distckpt.storage.paths import PathLike, open_directories, open_directory, open_file, require_directory

__all__ = [
    "MissingFileError",
    "PathLike",
    "Storage",
    "StorageFullError",
    "open_directories",
    "open_directory",
    "open_file",
    "require_directory",
]
