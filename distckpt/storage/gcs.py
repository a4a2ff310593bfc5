"""Google Cloud Storage's JSON API, with gcsfs for credentials, endpoints and connections."""

import json
import re
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from datetime import datetime
from typing import Any
from urllib.parse import quote

import aiohttp
from gcsfs.core import GCSFileSystem
from google.auth.exceptions import TransportError

from distckpt.storage.base import FileInfo
from distckpt.storage.buffers import Body, Bytes, collect
from distckpt.storage.objects import ObjectStorage, Page, Part, UploadLostError
from distckpt.storage.remote import BUSY_STATUSES
from distckpt.storage.retry import Fault, FaultError, Kind, diagnose

_BINARY = {"Content-Type": "application/octet-stream"}
_CANCELLED = 499


class _RefusalError(Exception):
    def __init__(self, status: int, body: bytes) -> None:
        message = body[:200].decode(errors="replace")
        self.reason = None
        with suppress(ValueError, LookupError, TypeError):
            error = json.loads(body)["error"]
            message = error["message"]
            self.reason = error["errors"][0]["reason"]
        super().__init__(f"{message or 'refused'} (HTTP {status})")
        self.status = status


class GCSStorage(ObjectStorage):
    """A resumable upload takes its parts one after another, so speed comes from parallel files."""

    def _connect(self) -> Any:
        client = GCSFileSystem(**self._options | {"asynchronous": True, "skip_instance_cache": True})
        # gcsfs would close it at exit: before a background save has ended, and on the wrong loop.
        client.close_session = lambda *_: None
        return client

    def _judge(self, error: BaseException) -> Fault:
        fault = diagnose(error)
        status = error.status if isinstance(error, _RefusalError) else None
        token_just_expired = status == 401 and getattr(error, "reason", None) == "authError"
        busy = status in BUSY_STATUSES or status == _CANCELLED or token_just_expired
        if (
            busy
            or isinstance(error, aiohttp.ClientError | TransportError)
            or getattr(error, "retryable", False)
        ):
            return Fault(Kind.PASSING, fault.reason)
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
        with nullcontext() if data is None else Body(data) as sent:
            async with session.request(
                method,
                client._location + url if url.startswith("/") else url,
                params=client._get_params(query),
                headers=client._get_headers({**headers, **length}),
                data=sent,
                timeout=client.requests_timeout,
            ) as reply:
                # Only a range is large, and only its length is sure not to be that of compressed bytes.
                body = await collect(
                    reply.content.read, reply.content_length if reply.status == 206 else None
                )
        if reply.status >= 400:
            raise _RefusalError(reply.status, bytes(body))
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
        reply = json.loads(bytes(body))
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
        return body if reply.status == 206 else body[start:end]

    async def _put(self, key: str, data: memoryview) -> None:
        await self._call(
            "POST", f"/upload/storage/v1/{self._address('')}", _BINARY, data, uploadType="media", name=key
        )

    async def _delete(self, key: str) -> None:
        try:
            await self._call("DELETE", f"/storage/v1/{self._address(key)}")
        except _RefusalError as error:
            await self._require_absent(key, error)

    async def _begin_upload(self, key: str) -> str:
        url = f"/upload/storage/v1/{self._address('')}"
        reply, _ = await self._call("POST", url, uploadType="resumable", name=key)
        return reply.headers["Location"]

    async def _put_part(self, key: str, upload: str, part: Part) -> Any:
        if part.last:
            return part  # sending it is what publishes the object
        reply = await self._send(upload, part)
        if reply.headers.get("Range") != f"bytes=0-{part.offset + len(part.data) - 1}":
            raise FaultError(Kind.PASSING, "the server kept only some of a part")
        return None

    async def _complete_upload(self, key: str, upload: str, receipts: list[Any]) -> None:
        if (await self._send(upload, receipts[-1])).status not in (200, 201):
            raise FaultError(Kind.PASSING, "the server kept only some of the last part")

    async def _send(self, upload: str, part: Part) -> aiohttp.ClientResponse:
        """Safe to repeat: the server passes over the bytes that it already has."""
        end = part.offset + len(part.data)
        span = {"Content-Range": f"bytes {part.offset}-{end - 1}/{end if part.last else '*'}"}
        try:
            return (await self._call("PUT", upload, _BINARY | span, part.data))[0]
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
            return json.loads(bytes(body))

        reply = self._ask("write", path, advance, None)
        while not reply["done"]:
            self._progress()
            reply = self._ask("write", path, advance, reply["rewriteToken"])


def _seconds(timestamp: str) -> float:
    # Python 3.10 reads neither "Z" nor fractions of just any length.
    timestamp = re.sub(r"(?<=\.)\d+", lambda digits: digits[0][:6].ljust(6, "0"), timestamp)
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()
