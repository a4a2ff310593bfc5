"""S3 and its look-alikes, through s3fs."""

import re
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import aiohttp
import botocore.exceptions as boto
import s3fs
from botocore.parsers import ResponseParserError
from fsspec.config import apply_config

from distckpt.errors import StorageError
from distckpt.storage import eventloop
from distckpt.storage.base import FileInfo
from distckpt.storage.buffers import Body, Bytes, collect
from distckpt.storage.objects import EMPTY_ANSWER, ObjectStorage, Page, Part, UploadLostError
from distckpt.storage.remote import broken_connection, busy, causes
from distckpt.storage.retry import Fault, FaultError, Kind, diagnose

COPY_PART_BYTES = 512 << 20

_PASSING_CODES = {
    "BadDigest",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestLimitExceeded",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "XAmzContentChecksumMismatch",
    "XAmzContentSHA256Mismatch",
}
_LOGIN_CODES = {
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_FULL_CODES = {"QuotaExceeded", "XMinioAdminBucketQuotaExceeded", "XMinioStorageFull"}
_BROKEN_CONNECTION = (
    aiohttp.ClientError,
    boto.ConnectionError,
    boto.FlexibleChecksumError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    ResponseParserError,
)
_ARN = re.compile(r"arn:[^/]*:(?:outpost/[^/]+/)?accesspoint/[^/]+")
# botocore takes any 200 for a success, though a connection that ends early leaves it empty.
_PROOF = {
    "complete_multipart_upload": "ETag",
    "copy_object": "CopyObjectResult",
    "create_multipart_upload": "UploadId",
    "put_object": "ETag",
    "upload_part": "ETag",
    "upload_part_copy": "CopyPartResult",
}


class S3Storage(ObjectStorage):
    parallel_parts = 16

    def _split(self, names: list[str]) -> tuple[str, list[str]]:
        arn = _ARN.match("/".join(names))
        return (arn[0], names[arn[0].count("/") + 1 :]) if arn else super()._split(names)

    def _connect(self) -> Any:
        options = apply_config(s3fs.S3FileSystem, self._options)
        # Retries are ours alone. Those of s3fs and botocore would multiply with them.
        config = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": 64,
            "read_timeout": eventloop.SILENCE,
        }
        options["config_kwargs"] = config | (options.get("config_kwargs") or {})
        client = s3fs.S3FileSystem(**options | {"asynchronous": True, "skip_instance_cache": True})
        client.retries = 1
        return client

    def _judge(self, error: BaseException) -> Fault:
        if (refusal := _refusal(error)) is None:
            if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
                return Fault(Kind.LOGIN, str(error))
            return broken_connection(error) if isinstance(error, _BROKEN_CONNECTION) else diagnose(error)
        metadata = refusal.response.get("ResponseMetadata", {})
        code, status = _code(error), metadata.get("HTTPStatusCode", 0)
        reason = f"{refusal.response.get('Error', {}).get('Message') or 'refused'} ({code or status})"
        if code == "NoSuchKey":
            return Fault(Kind.MISSING, "no such file")
        if code in _FULL_CODES or status == 507:
            return Fault(Kind.FULL, reason)
        if code in _PASSING_CODES or status in (408, 429) or (status >= 500 and status != 501):
            return busy(reason, status, metadata.get("HTTPHeaders"))
        return Fault(Kind.LOGIN if code in _LOGIN_CODES else Kind.LASTING, reason)

    async def _call(self, method: str, **parameters: Any) -> Any:
        client = self._client()
        parameters = {name: value for name, value in parameters.items() if value is not None}
        try:
            reply = await client._call_s3(method, client.req_kw, Bucket=self._bucket, **parameters)
        except OSError as error:
            if _code(error) in ("NoSuchUpload", "InvalidPart"):
                raise UploadLostError from None
            raise
        except KeyError as error:  # an older botocore makes a refusal of an empty 200, and s3fs trips on it
            if error.args == ("Error",):
                raise FaultError(*EMPTY_ANSWER) from None
            raise
        if method in _PROOF and not reply.get(_PROOF[method]):
            raise FaultError(*EMPTY_ANSWER)
        return reply

    async def _send(self, method: str, data: memoryview, **parameters: Any) -> Any:
        client = self._client()
        await client.set_session()
        events = (await client.get_s3(self._bucket)).meta.events
        events.register("before-call.s3", _checksum_in_a_header, unique_id=__name__)
        with Body(data, copies=False) as body:
            return await self._call(method, Body=body, **parameters)

    async def _list(self, prefix: str, deep: bool, count: int, page: str | None) -> Page:
        delimiter = None if deep else "/"
        reply = await self._call(
            "list_objects_v2", Prefix=prefix, Delimiter=delimiter, MaxKeys=count, ContinuationToken=page
        )
        if reply["ResponseMetadata"]["HTTPHeaders"].get("content-length") == "0":
            raise FaultError(*EMPTY_ANSWER)
        if "IsTruncated" not in reply:  # botocore reads any XML, a proxy's web page too, as an empty listing
            raise FaultError(Kind.LASTING, "the server's answer is not an S3 listing")
        objects = {
            entry["Key"]: FileInfo(entry["Size"], entry["LastModified"].timestamp())
            for entry in reply.get("Contents", [])
        }
        prefixes = [entry["Prefix"] for entry in reply.get("CommonPrefixes", [])]
        return Page(objects, prefixes, reply["NextContinuationToken"] if reply["IsTruncated"] else None)

    async def _get(self, key: str, start: int, end: int) -> Bytes:
        try:
            reply = await self._call("get_object", Key=key, Range=f"bytes={start}-{end - 1}")
        except OSError as error:
            if _code(error) == "InvalidRange":
                return b""
            if _code(error) == "AccessDenied" and await self._is_unlisted(key):
                raise FaultError(Kind.MISSING, "no such file") from None
            raise
        with closing(reply["Body"]) as body:
            data = await collect(body.read, reply.get("ContentLength"))
        if not data and "ETag" not in reply:
            raise FaultError(*EMPTY_ANSWER)
        return data if "ContentRange" in reply else data[start:end]

    async def _is_unlisted(self, key: str) -> bool:
        """S3 may answer 403 for a missing key when we may list only part of the bucket."""
        with suppress(OSError):
            page = await self._list(key, True, 1, None)  # the key itself would come first
            return key not in page.objects and bool(page.objects or not page.next)
        return False

    async def _put(self, key: str, data: memoryview) -> None:
        await self._send("put_object", data, Key=key)

    async def _delete(self, key: str) -> None:
        try:
            await self._call("delete_object", Key=key)
        except OSError as error:
            if _code(error) != "NoSuchKey":
                raise

    async def _delete_batch(self, keys: list[str]) -> Collection[str]:
        objects = [{"Key": key} for key in keys if key.isprintable()]  # XML would change the others
        reply = await self._call("delete_objects", Delete={"Objects": objects})
        return [entry["Key"] for entry in reply.get("Deleted", [])]

    async def _begin_upload(self, key: str) -> str:
        return str((await self._call("create_multipart_upload", Key=key))["UploadId"])

    async def _put_part(self, key: str, upload: str, part: Part) -> Any:
        return await self._send("upload_part", part.data, Key=key, UploadId=upload, PartNumber=part.number)

    async def _complete_upload(self, key: str, upload: str, receipts: list[Any]) -> None:
        # An upload begun with a checksum algorithm is refused without each part's checksum.
        algorithm = self._client().s3_additional_kwargs.get("ChecksumAlgorithm")
        fields = ["ETag", f"Checksum{algorithm.upper()}"] if algorithm else ["ETag"]
        parts = [
            {"PartNumber": number} | {field: reply[field] for field in fields if field in reply}
            for number, reply in enumerate(receipts, 1)
        ]
        await self._call(
            "complete_multipart_upload", Key=key, UploadId=upload, MultipartUpload={"Parts": parts}
        )

    async def _abort_upload(self, key: str, upload: str) -> None:
        with suppress(UploadLostError):
            await self._call("abort_multipart_upload", Key=key, UploadId=upload)

    def _copy(self, source: str, path: str) -> None:
        size = self._ask("read", source, partial(self._call, "head_object", Key=self._key(source)))[
            "ContentLength"
        ]
        names = {"Key": self._key(path), "CopySource": {"Bucket": self._bucket, "Key": self._key(source)}}
        if size <= COPY_PART_BYTES:
            self._ask("write", path, partial(self._call, "copy_object", **names))
            return

        async def copy_part(upload: str, number: int, start: int) -> Any:
            span = f"bytes={start}-{min(size, start + COPY_PART_BYTES) - 1}"
            reply = await self._call(
                "upload_part_copy", UploadId=upload, PartNumber=number, CopySourceRange=span, **names
            )
            return reply["CopyPartResult"]

        def requests(upload: str) -> Iterator[tuple[Callable[[], Awaitable[Any]], int]]:
            for number, start in enumerate(range(0, size, COPY_PART_BYTES), 1):
                yield partial(copy_part, upload, number, start), 0

        self._upload(path, requests)

    def remove_directory(self, path: str) -> None:
        self._abort_orphans(path)
        super().remove_directory(path)

    def _abort_orphans(self, path: str) -> None:
        """The parts that a killed writer sent are in no listing, yet are paid for until aborted."""
        page = partial(self._call, "list_multipart_uploads", Prefix=self._prefix(path))
        with suppress(StorageError):  # it takes permissions that saving does not
            while True:
                reply = self._ask("list", path, page)
                for upload in reply.get("Uploads", []):
                    if upload["Key"].startswith(self._prefix(path)):
                        self._ask("remove", path, self._abort_upload, upload["Key"], upload["UploadId"])
                server = reply["ResponseMetadata"]["HTTPHeaders"].get("server", "")
                if reply.get("IsTruncated"):
                    after = {"KeyMarker": reply.get("NextKeyMarker")}
                    page = partial(page, **after, UploadIdMarker=reply.get("NextUploadIdMarker"))
                elif server.startswith("MinIO") and page.keywords["Prefix"]:
                    page = partial(page, Prefix=None)  # it takes a prefix for a whole key
                else:
                    return


def _checksum_in_a_header(context: dict[str, Any], **_: Any) -> None:
    """Over TLS botocore would send it after the body: that takes two more copies, and MinIO then hangs up."""
    if isinstance(algorithm := context.get("checksum", {}).get("request_algorithm"), dict):
        algorithm["in"] = "header"


def _refusal(error: BaseException) -> Any:
    """The server's own answer. s3fs turns a missing bucket and a missing key into the same error."""
    return next((cause for cause in causes(error) if isinstance(cause, boto.ClientError)), None)


def _code(error: BaseException) -> str | None:
    refusal = _refusal(error)
    return refusal.response.get("Error", {}).get("Code") if refusal else None
