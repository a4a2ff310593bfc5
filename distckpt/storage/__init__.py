"""Places that hold files: local directories and fsspec URLs, behind one interface."""

from distckpt.storage.base import MissingFileError, Storage, StorageFullError
from distckpt.storage.paths import open_directory, open_file, require_directory

__all__ = [
    "MissingFileError",
    "Storage",
    "StorageFullError",
    "open_directory",
    "open_file",
    "require_directory",
]
