"""From what users type to a storage, refusing paths of the wrong kind before anything is written."""

import inspect
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from distckpt.errors import CheckpointError, CheckpointPathError, Code, Failure
from distckpt.storage import drive
from distckpt.storage.base import Storage
from distckpt.storage.credentials import without_credentials
from distckpt.storage.local import LocalStorage

PathLike = str | os.PathLike[str]

_URL = re.compile(r"((?:[a-z][a-z0-9+._-]*::)*[a-z][a-z0-9+._-]+)://(.*)", re.IGNORECASE | re.DOTALL)
# Path drops a URL's second slash, and resolve() or abspath() then put a directory before it.
_MANGLED = re.compile(
    r"(?:.*/)?(s3a?|gs|gcs|abfss?|adl|az|(?:web)?hdfs|hf|oci|oss|smb|ssh|s?ftp|https?|memory|file):/(.*)",
    re.IGNORECASE | re.DOTALL,
)
_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}
_NOT_TEXT = re.compile(r"[\ud800-\udfff]")
_WEIGHTS = re.compile(
    r"(.+?)\.(pt|pth|bin|ckpt|safetensors|pkl|pickle|npz|npy|h5|onnx|gguf|msgpack|(?:pth|pt)\.tar)",
    re.IGNORECASE | re.DOTALL,
)


def open_directory(location: PathLike, options: Mapping[str, Any] | None = None) -> Storage:
    """The storage for a local path or an fsspec URL. Creates nothing and contacts nothing."""
    return _open(*_parse(location), options)


def open_directories(locations: Sequence[PathLike], options: Mapping[str, Any] | None) -> list[Storage]:
    """Give each place the options that are meant for it, and no other service's keys or endpoint."""
    protocols = [_protocol(open_directory(location)) for location in locations]
    remote = {protocol for protocol in protocols if protocol}
    options = options or {}
    by_protocol = {_ALIASES.get(name, name): value for name, value in options.items()}
    if not (remote & by_protocol.keys() and all(isinstance(each, Mapping) for each in options.values())):
        takers = {protocol for protocol in remote if len(remote) == 1 or _takes(protocol, options)}
        if options and len(remote) > 1 and len(takers) != 1:
            example = ", ".join(f"{protocol!r}: {{...}}" for protocol in protocols)
            raise ValueError(
                "storage_options could be meant for the root or for the mirror, which are different kinds "
                f"of storage. Give them by protocol: storage_options={{{example}}}."
            )
        by_protocol = dict.fromkeys(takers, options)
    return [
        open_directory(each, by_protocol.get(kind)) for each, kind in zip(locations, protocols, strict=True)
    ]


def require_directory(storage: Storage, *, for_writing: bool) -> None:
    """Refuse a place that is not, and could not become, a directory of checkpoints."""
    url = storage.url()
    if _NOT_TEXT.search(url):
        raise CheckpointPathError(
            f"the path {url!r} is not valid UTF-8. Rename it, or reach it through a link whose path is."
        )
    if for_writing:
        _require_drive_mounted(storage)
    if (file := storage.blocking_file()) is not None:
        problem = f"is {_describe(file)}" if file == url else f"lies under {file}, which is {_describe(file)}"
        raise CheckpointPathError(
            f"{url} {problem}, but checkpoints need a directory. "
            f"Use one such as {_directory_beside(file)}{url[len(file) :]}."
        )
    if for_writing and _WEIGHTS.fullmatch(url.rpartition("/")[2]) and not storage.exists():
        use = f"Use one such as {_directory_beside(url)}"
        raise Failure(
            Code.BAD_PATH,
            f"{url} is named like a file, but checkpoints need a directory.",
            f"{use}, or write a single file with distckpt.save_file.",
            f"{use}.",
        ).error()


def open_file(
    location: PathLike,
    options: Mapping[str, Any] | None = None,
    *,
    for_writing: bool,
    timeout: float | None = None,
) -> tuple[Storage, str]:
    """The storage of a file's directory, and the file's name. Creates nothing."""
    protocol, path = _parse(location)
    itself = _open(protocol, path, options).within(timeout)
    url = itself.url()
    parent, _, name = path.rpartition("/")
    typed_as_directory = os.fspath(location).rpartition("/")[2] in ("", ".", "..")
    if for_writing:
        _require_drive_mounted(itself)
    file = itself.blocking_file()
    if file is not None and file != url:
        raise CheckpointPathError(
            f"{url} lies under {file}, which is {_describe(file)}. "
            f"Use a path such as {_directory_beside(file)}{url[len(file) :]}."
        )
    if typed_as_directory or (file is None and itself.exists()):
        example = url if file else f"{url.rstrip('/')}/model.pt"
        raise CheckpointPathError(
            f"{without_credentials(os.fspath(location))} names a directory, but a file is needed. "
            f"Use a file name such as {example}."
        )
    if not protocol and os.path.exists(path) and not os.path.isfile(path):
        raise CheckpointPathError(f"{url} is a device, pipe or socket. Use a regular file such as model.pt.")
    return _open(protocol, parent or "/", options).within(timeout), name


def _parse(location: PathLike) -> tuple[str, str]:
    """Split into a protocol, empty for local files, and a path with no trailing slash."""
    if sys.platform == "win32" or not hasattr(os, "O_DIRECTORY"):
        raise CheckpointError("distckpt runs on Linux and macOS, not on Windows. Run it under WSL 2.")
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str):
        raise TypeError(f"a path must be a str or a pathlib.Path, not {type(text).__name__}.")
    if not text.strip():
        raise CheckpointPathError("the path is empty. Give one such as runs/my-model.")
    if "\0" in text:
        raise CheckpointPathError(f"the path {without_credentials(text)!r} contains a NUL character.")
    if url := _URL.fullmatch(text.lstrip()):
        protocol, path = url[1].lower(), url[2]
        if not path:
            raise CheckpointPathError(f"{text} names no place. Give one such as {protocol}://name/runs.")
        if protocol not in ("file", "local"):
            return protocol, path.rstrip("/") or "/"
        text = re.sub("^localhost/", "/", path)
    elif mangled := _MANGLED.fullmatch(text):
        protocol = mangled[1]
        meant = f"{protocol}://{'/' if protocol == 'file' else ''}{mangled[2].lstrip('/')}"
        raise CheckpointPathError(
            "the path is a URL that has lost a slash, as happens in pathlib.Path and os.path.abspath. "
            f'Pass it as a string: "{without_credentials(meant)}".'
        )
    return "", _absolute(text)


def _absolute(path: str) -> str:
    parts = PurePosixPath(os.path.expanduser(path)).parts
    if ".." in parts:  # after a symbolic link, ".." is not the directory that the text suggests
        cut = len(parts) - parts[::-1].index("..")
        parts = (os.path.realpath(os.path.join(*parts[:cut])), *parts[cut:])
    return os.path.abspath(os.path.join("", *parts))


def _open(protocol: str, path: str, options: Mapping[str, Any] | None) -> Storage:
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(options).__name__}.")
    if not protocol:
        return LocalStorage(path)
    from distckpt.storage.urls import open_url

    return open_url(protocol, path, options or {})


def _require_drive_mounted(storage: Storage) -> None:
    # MyDrive's presence proves nothing: any earlier makedirs creates it on the VM's own disk.
    if storage.syncs_late and (point := drive.mount_point(storage.url())) and not os.path.ismount(point):
        raise CheckpointPathError(
            f"{storage.url()} is on Google Drive, which is not mounted, so the files would vanish with "
            f"this machine. First run: from google.colab import drive; drive.mount({point!r})"
        )


def _describe(file: str) -> str:
    return "a link that leads nowhere" if os.path.islink(file) and not os.path.exists(file) else "a file"


def _directory_beside(file: str) -> str:
    parent, _, name = file.rpartition("/")
    weights = _WEIGHTS.fullmatch(name)
    return f"{parent}/{weights[1] if weights else name}-checkpoints"


def _protocol(storage: Storage) -> str:
    """Empty for a local directory."""
    protocol, found, _ = storage.url().partition("://")
    return _ALIASES.get(protocol, protocol) if found else ""


def _takes(protocol: str, options: Mapping[str, Any]) -> bool:
    import fsspec  # slow, and local roots do without it

    classes = fsspec.get_filesystem_class(protocol).__mro__
    constructors = [inspect.signature(vars(each)["__init__"]) for each in classes if "__init__" in vars(each)]
    return options.keys() <= {name for each in constructors for name in each.parameters}
