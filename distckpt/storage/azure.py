"""Azure Blob Storage through Azure's own client, with adlfs for options and credentials."""

import re
import secrets
import time
import weakref
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import aiohttp
from adlfs import AzureBlobFileSystem
from azure.core import exceptions as azure

from distckpt.errors import StorageError
from distckpt.storage import eventloop
from distckpt.storage.base import FileInfo
from distckpt.storage.buffers import Body, Bytes
from distckpt.storage.objects import EMPTY_ANSWER, ObjectStorage, Page, Part, UploadLostError
from distckpt.storage.remote import BUSY_STATUSES, broken_connection, busy
from distckpt.storage.retry import Fault, FaultError, Kind, diagnose

_ACCOUNT = re.compile(r"(?:.*@)?(\w+)\.(?:dfs|blob)\.core\.windows\.net")
_BROKEN_CONNECTION = (
    aiohttp.ClientError,
    azure.IncompleteReadError,
    azure.ServiceRequestError,
    azure.ServiceResponseError,
)


class AzureStorage(ObjectStorage):
    """It asks nothing about the account or the container, so a container's SAS is enough."""

    parallel_parts = 16
    keys_per_delete = 256

    def _split(self, names: list[str]) -> tuple[str, list[str]]:
        container, _, host = names[0].partition("@")
        if not host and _ACCOUNT.fullmatch(container) and names[1:]:
            return names[1], names[2:]
        return container, names[1:]

    def _connect(self) -> Any:
        account = _ACCOUNT.fullmatch(self._location.split("/")[2])
        options = ({"account_name": account[1]} if account else {}) | self._options
        ours = {"asynchronous": True, "loop": eventloop.this_loop(), "skip_instance_cache": True}
        client = AzureBlobFileSystem(**options | ours)
        # adlfs would close it at exit, before a background save has ended, and hang doing so in a fork.
        for reference in weakref.getweakrefs(client):
            if isinstance(finalizer := reference.__callback__, weakref.finalize):
                finalizer.detach()
        return client

    def _judge(self, error: BaseException) -> Fault:
        if isinstance(error, _BROKEN_CONNECTION):
            return broken_connection(error)
        if not isinstance(error, azure.HttpResponseError):
            return diagnose(error)
        code, status = _code(error), error.status_code
        reason = f"{error.message.splitlines()[0]} ({code or status})" if status else error.message
        if code == "BlobNotFound":
            return Fault(Kind.MISSING, "no such file")
        if code == "ContainerNotFound":
            return Fault(Kind.LASTING, "the bucket does not exist (ContainerNotFound)")
        if status is not None and status in (200, *BUSY_STATUSES):  # 200 is not how Azure confirms a change
            return busy(reason, status, getattr(error.response, "headers", None))
        if isinstance(error, azure.ClientAuthenticationError):
            return Fault(Kind.LOGIN, reason)
        return Fault(
            Kind.PASSING if isinstance(error.inner_exception, _BROKEN_CONNECTION) else Kind.LASTING, reason
        )

    def _container(self) -> Any:
        return self._client().service_client.get_container_client(self._bucket)

    async def _call(self, key: str, method: str, *args: Any, **kwargs: Any) -> Any:
        return await getattr(self._container().get_blob_client(key), method)(*args, **kwargs, **_once())

    async def _list(self, prefix: str, deep: bool, count: int, page: str | None) -> Page:
        container = self._container()
        method = container.list_blobs if deep else container.walk_blobs
        pages = method(prefix or None, include=["metadata"], results_per_page=count, **_once()).by_page(page)
        objects, prefixes = {}, []
        async for entry in await anext(pages):
            if not hasattr(entry, "last_modified"):
                prefixes.append(entry.name)
            else:
                key = f"{entry.name}/" if _is_folder(entry) else entry.name
                objects[key] = FileInfo(entry.size, entry.last_modified.timestamp())
        if pages.container is None:  # the client reads any XML as an empty listing
            raise FaultError(Kind.LASTING, "the server's answer is not an Azure listing")
        return Page(objects, prefixes, pages.continuation_token)

    async def _get(self, key: str, start: int, end: int) -> Bytes:
        try:
            data: bytes = await (await self._call(key, "download_blob", start, end - start)).readall()
        except azure.HttpResponseError as error:
            if error.status_code != 416:
                raise
            data = b""
        except ValueError:  # the answer has no range
            data = b""
        if not data:
            properties = await self._call(key, "get_blob_properties")
            if _is_folder(properties):
                raise FaultError(Kind.MISSING, "it is a directory")
            if properties.size > start:
                raise FaultError(*EMPTY_ANSWER)
        return data

    async def _put(self, key: str, data: memoryview) -> None:
        _require_proof(await self._call(key, "upload_blob", bytes(data), overwrite=True))

    async def _delete(self, key: str) -> None:
        if key.endswith("/"):
            with suppress(azure.ResourceNotFoundError):
                if _is_folder(await self._call(key[:-1], "get_blob_properties")):
                    key = key[:-1]
        try:
            await self._call(key, "delete_blob")
        except azure.HttpResponseError as error:
            if _code(error) != "BlobNotFound":
                raise

    async def _delete_batch(self, keys: list[str]) -> Collection[str]:
        replies = await self._container().delete_blobs(*keys, raise_on_any_failure=False, **_once())
        statuses = [reply.status_code async for reply in replies]
        return [key for key, status in zip(keys, statuses, strict=True) if status == 202]

    async def _begin_upload(self, key: str) -> str:
        return secrets.token_hex(13)

    async def _put_part(self, key: str, upload: str, part: Part) -> Any:
        block = f"{upload}{part.number:06d}"
        with Body(part.data) as body:
            await self._call(key, "stage_block", block, body, len(part.data))
        return block

    async def _complete_upload(self, key: str, upload: str, receipts: list[Any]) -> None:
        try:
            _require_proof(await self._call(key, "commit_block_list", receipts))
        except azure.HttpResponseError as error:
            if _code(error) == "InvalidBlockList":
                raise UploadLostError from None
            raise

    async def _abort_upload(self, key: str, upload: str) -> None:
        """There is no such request. Azure drops uncommitted blocks after a week."""

    def _copy(self, source: str, path: str) -> None:
        key = self._key(path)

        async def start() -> Any:
            url = self._container().get_blob_client(self._key(source)).url
            return _require_proof(await self._call(key, "start_copy_from_url", url))

        started = self._ask("write", path, start)
        status, copied, moved = started["copy_status"], None, time.monotonic()
        try:
            # The blob exists at once, and is empty until the server has finished in its own time.
            while status == "pending" and (waited := time.monotonic() - moved) < self._patience() / 2:
                time.sleep(min(0.02 + waited / 4, 1))
                copy = self._ask("write", path, self._call, key, "get_blob_properties").copy
                if copy.progress != copied:
                    copied, moved = copy.progress, time.monotonic()
                    self._progress()
                status = copy.status
        finally:
            if status != "success":
                with suppress(StorageError):
                    self._ask("remove", path, self._call, key, "abort_copy", started["copy_id"])
                self._ask("remove", path, self._delete, key)
        if status != "success":
            raise StorageError(f"could not copy {self.url(source)}: the server did not finish")


def _once() -> dict[str, float]:
    """Retries are ours alone. The client's would multiply with them."""
    return {"retry_total": 0, "connection_timeout": eventloop.SILENCE, "read_timeout": eventloop.SILENCE}


def _require_proof(reply: Any) -> Any:
    if not reply.get("etag"):
        raise FaultError(*EMPTY_ANSWER)
    return reply


def _is_folder(blob: Any) -> bool:
    """Data Lake accounts and blobfuse show a folder as an empty blob with this mark."""
    metadata = blob.metadata or {}
    return any(name.lower() == "hdi_isfolder" and value == "true" for name, value in metadata.items())


def _code(error: azure.HttpResponseError) -> str | None:
    code = getattr(error, "error_code", None)
    return getattr(code, "value", code)
