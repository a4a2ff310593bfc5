"""Choosing the backend for a URL. Importing fsspec is slow, so local paths never come here."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import fsspec

from distckpt.errors import CheckpointPathError
from distckpt.storage.base import Storage
from distckpt.storage.credentials import without_credentials
from distckpt.storage.generic import FsspecStorage
from distckpt.storage.sftp import SFTPStorage

_EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "az": "azure",
    "abfs": "azure",
    "abfss": "azure",
}


def open_url(protocol: str, path: str, options: Mapping[str, Any]) -> Storage:
    shown = without_credentials(f"{protocol}://{path}")
    if "::" in protocol:
        raise CheckpointPathError(
            f"{shown} is a chained URL, and a cache in the chain could hide or delay a commit. "
            f"Use {shown.split('::', protocol.count('::'))[-1]}."
        )
    extra = _EXTRAS.get(protocol)
    try:
        if extra == "s3":
            from distckpt.storage.s3 import S3Storage

            return S3Storage(protocol, path, options)
        if extra == "gcs":
            from distckpt.storage.gcs import GCSStorage

            return GCSStorage(protocol, path, options)
        if extra == "azure":
            from distckpt.storage.azure import AzureStorage

            return AzureStorage(protocol, path, options)
        if protocol not in fsspec.registry and protocol not in fsspec.available_protocols():
            raise CheckpointPathError(
                f"{shown} has the unknown protocol {protocol!r}. "
                "Use a local path, s3://, gs://, az://, or another of fsspec.available_protocols()."
            )
        with suppress(ValueError):  # not chained: it may quote a password that it took for a port
            return (SFTPStorage if protocol in ("sftp", "ssh") else FsspecStorage)(protocol, path, options)
        raise CheckpointPathError(
            f"{shown} is not a valid URL. If it holds a password, pass that in storage_options."
        )
    except ImportError as error:
        remedy = f'Run: pip install "distckpt[{extra}]"' if extra else "Install it, then try again."
        raise CheckpointPathError(f"{shown} needs a package that is missing ({error}). {remedy}") from error
