"""Google Cloud Storage's JSON API, with gcsfs for credentials, endpoints and connections."""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import quote

import aiohttp
from gcsfs.core import GCSFileSystem
from google.auth.exceptions import RefreshError, TransportError

from distckpt.storage import eventloop
from distckpt.storage.base import FileInfo
from distckpt.storage.buffers import Body, Bytes, collect
from distckpt.storage.objects import EMPTY_ANSWER, ObjectStorage, Page, Part, UploadLostError
from distckpt.storage.remote import BUSY_STATUSES, broken_connection, busy, causes
from distckpt.storage.retry import Fault, FaultError, Kind, diagnose

_BINARY = {"Content-Type": "application/octet-stream"}
_CANCELLED = 499
_STATUS = re.compile(rb"^HTTP/1\.1 (\d+)", re.MULTILINE)


class _RefusalError(Exception):
    def __init__(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        message = body[:200].decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            message = json.loads(body)["error"]["message"]
        super().__init__(f"{message or 'refused'} (HTTP {status})")
        self.status, self.headers = status, headers


class GCSStorage(ObjectStorage):
    """A resumable upload takes its parts one after another, so speed comes from parallel files."""

    keys_per_delete = 100

    def _connect(self) -> Any:
        client = GCSFileSystem(**self._options | {"asynchronous": True, "skip_instance_cache": True})
        # gcsfs would close it at exit: before a background save has ended, and on the wrong loop.
        client.close_session = lambda *_: None
        return client

    def _judge(self, error: BaseException) -> Fault:
        fault = diagnose(error)
        if isinstance(error, _RefusalError):
            if error.status in (*BUSY_STATUSES, _CANCELLED):
                return busy(fault.reason, error.status, error.headers)
            return Fault(Kind.LOGIN, fault.reason) if error.status == 401 else fault
        for cause in causes(error):
            if isinstance(cause, aiohttp.ClientError | TransportError) or getattr(cause, "retryable", False):
                return broken_connection(cause)
            if isinstance(cause, RefreshError):
                return Fault(Kind.LOGIN, str(cause))
        return fault

    async def _call(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] = {},
        data: memoryview | None = None,
        **query: Any,
    ) -> tuple[aiohttp.ClientResponse, Bytes]:
        """One attempt. gcsfs's own requests retry for half a minute, and lose the status of an error."""
        client = self._client()
        session = await client._set_session()
        length = {} if data is None else {"Content-Length": str(len(data))}
        # It may have to fetch a new token, which it does without the loop.
        signed = await eventloop.off_the_loop(partial(client._get_headers, {**headers, **length}))
        silence = aiohttp.ClientTimeout(sock_connect=eventloop.SILENCE, sock_read=eventloop.SILENCE)
        with nullcontext() if data is None else Body(data) as sent:
            async with session.request(
                method,
                client._location + url if url.startswith("/") else url,
                params=client._get_params(query),
                headers=signed,
                data=sent,
                timeout=self._options.get("requests_timeout", silence),
            ) as reply:
                # Only a range is large, and only its length is sure not to be that of compressed bytes.
                body = await collect(
                    reply.content.read, reply.content_length if reply.status == 206 else None
                )
        if reply.status >= 400:
            raise _RefusalError(reply.status, reply.headers, bytes(body))
        return reply, body

    def _address(self, key: str) -> str:
        return f"b/{quote(self._bucket, safe='')}/o" + (f"/{quote(key, safe='')}" if key else "")

    async def _list(self, prefix: str, deep: bool, count: int, page: str | None) -> Page:
        query = {"prefix": prefix, "delimiter": None if deep else "/", "maxResults": count, "pageToken": page}
        try:
            _, body = await self._call("GET", f"/storage/v1/{self._address('')}", {}, None, **query)
        except _RefusalError as error:
            if error.status == 404:
                raise FaultError(Kind.LASTING, "the bucket does not exist") from None
            raise
        reply = _document(body)
        objects = {
            entry["name"]: FileInfo(int(entry["size"]), _seconds(entry["updated"]))
            for entry in reply.get("items", [])
        }
        return Page(objects, reply.get("prefixes", []), reply.get("nextPageToken"))

    async def _require_absent(self, key: str, error: _RefusalError) -> None:
        """Raise unless `error` says that the object is missing. A missing bucket is a 404 too."""
        if error.status != 404:
            raise error
        await self._list(key, False, 1, None)

    async def _get(self, key: str, start: int, end: int) -> Bytes:
        url, span = f"/download/storage/v1/{self._address(key)}", {"Range": f"bytes={start}-{end - 1}"}
        try:
            reply, body = await self._call("GET", url, span, alt="media")
        except _RefusalError as error:
            if error.status == 416:
                return b""
            await self._require_absent(key, error)
            raise FaultError(Kind.MISSING, "no such file") from None
        if not body and reply.status != 206:
            listed = (await self._list(key, True, 1, None)).objects.get(key)
            if listed is None or listed.size:
                raise FaultError(*EMPTY_ANSWER)
        return body if reply.status == 206 else body[start:end]

    async def _put(self, key: str, data: memoryview) -> None:
        url = f"/upload/storage/v1/{self._address('')}"
        _document((await self._call("POST", url, _BINARY, data, uploadType="media", name=key))[1])

    async def _delete(self, key: str) -> None:
        try:
            await self._call("DELETE", f"/storage/v1/{self._address(key)}")
        except _RefusalError as error:
            await self._require_absent(key, error)

    async def _delete_batch(self, keys: list[str]) -> Collection[str]:
        boundary = secrets.token_hex(16)
        parts = [
            f"--{boundary}\r\nContent-Type: application/http\r\n\r\n"
            f"DELETE /storage/v1/{self._address(key)} HTTP/1.1\r\n\r\n\r\n"
            for key in keys
        ]
        data = memoryview("".join([*parts, f"--{boundary}--\r\n"]).encode())
        kind = {"Content-Type": f'multipart/mixed; boundary="{boundary}"'}
        _, body = await self._call("POST", "/batch/storage/v1", kind, data)
        statuses = _STATUS.findall(bytes(body))  # in the order of the requests
        return [key for key, status in zip(keys, statuses, strict=True) if status.startswith(b"2")]

    async def _begin_upload(self, key: str) -> str:
        url = f"/upload/storage/v1/{self._address('')}"
        reply, _ = await self._call("POST", url, uploadType="resumable", name=key)
        if "Location" not in reply.headers:
            raise FaultError(*EMPTY_ANSWER)
        return reply.headers["Location"]

    async def _put_part(self, key: str, upload: str, part: Part) -> Any:
        if part.last:
            return part  # sending it is what publishes the object
        reply, _ = await self._send(upload, part)
        if reply.headers.get("Range") != f"bytes=0-{part.offset + len(part.data) - 1}":
            raise FaultError(Kind.PASSING, "the server kept only some of a part")
        return None

    async def _complete_upload(self, key: str, upload: str, receipts: list[Any]) -> None:
        reply, body = await self._send(upload, receipts[-1])
        if reply.status not in (200, 201):
            raise FaultError(Kind.PASSING, "the server kept only some of the last part")
        _document(body)

    async def _send(self, upload: str, part: Part) -> tuple[aiohttp.ClientResponse, Bytes]:
        """Safe to repeat: the server passes over the bytes that it already has."""
        end = part.offset + len(part.data)
        span = {"Content-Range": f"bytes {part.offset}-{end - 1}/{end if part.last else '*'}"}
        try:
            return await self._call("PUT", upload, _BINARY | span, part.data)
        except _RefusalError as error:
            if error.status in (404, 410, _CANCELLED):
                raise UploadLostError from None
            raise

    async def _abort_upload(self, key: str, upload: str) -> None:
        with suppress(_RefusalError):  # success, too, has the status of an error
            await self._call("DELETE", upload)

    def _copy(self, source: str, path: str) -> None:
        url = f"/storage/v1/{self._address(self._key(source))}/rewriteTo/{self._address(self._key(path))}"

        async def advance(token: str | None) -> Any:
            _, body = await self._call("POST", url, {"Content-Type": "application/json"}, rewriteToken=token)
            return _document(body)

        reply = self._ask("write", path, advance, None)
        while not reply["done"]:
            self._progress()
            reply = self._ask("write", path, advance, reply["rewriteToken"])


def _document(body: Bytes) -> Any:
    if not body:
        raise FaultError(*EMPTY_ANSWER)
    return json.loads(bytes(body))


def _seconds(timestamp: str) -> float:
    # Python 3.10 reads neither "Z" nor fractions of just any length.
    timestamp = re.sub(r"(?<=\.)\d+", lambda digits: digits[0][:6].ljust(6, "0"), timestamp)
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()
