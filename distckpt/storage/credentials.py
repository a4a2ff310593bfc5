"""Keeping credentials out of everything that users see."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

# A password may hold "/" and "@". In "host:8080/run@2" there is a port and no password. A name
# alone before "@" is a token on the web, and elsewhere part of the address, as in Azure's URLs.
_USER = re.compile(
    r"(?<=://)(?!arn:)[^/:\s]*:(?!\d+/)[^@]*@(?:[^/]*@)?|(?:(?<=http://)|(?<=https://))[^/\s]*@",
    re.IGNORECASE,
)
_QUERY = re.compile(
    r"([?&][\w-]*(?:sig|signature|token|key|secret|password|credential|upload_id)=)([^&\s]+)", re.IGNORECASE
)
_SECRET_NAME = re.compile("key|secret|token|pass|credential|sig|auth|cookie|connection_string", re.IGNORECASE)
_SETTING = re.compile(r"(?:AccountKey|\bsig)=([^;&]+)", re.IGNORECASE)  # in Azure's strings and tokens
_SHORTEST_SECRET = 4  # hiding every "a" would garble a message and give the secret away


def without_credentials(text: str) -> str:
    """Drop what the URLs in a text carry of passwords and tokens."""
    return _QUERY.sub(r"\1***", _USER.sub("", text))


def redact(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Also hide each secret of a storage wherever it stands: servers and libraries quote them."""
    environment = {
        name: value for name, value in os.environ.items() if name.startswith(("AWS_", "AZURE_", "HF_"))
    }
    secrets = {
        form
        for secret in _secrets([url, options, environment], named_secret=False)
        for form in (secret, unquote(secret), quote(secret, safe=""), repr(secret)[1:-1])
        if len(form) >= _SHORTEST_SECRET
    }
    text = without_credentials(text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _secrets(value: object, named_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, named_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, named_secret)
    elif isinstance(value, bytes):
        yield from _secrets(value.decode(errors="replace"), named_secret)
    elif isinstance(value, str):
        if named_secret:
            yield from (value, value.strip(), value.removeprefix("Bearer "))
            yield from _SETTING.findall(value)
        for user in _USER.findall(value):
            yield from user[:-1].split(":", 1)
        yield from (secret for _, secret in _QUERY.findall(value))
