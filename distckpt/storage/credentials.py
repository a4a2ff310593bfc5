"""Keeping credentials out of everything that users see."""

from __future__ import annotations

import re

# A password may hold "/" and "@", as S3 secrets do; "host:8080/run@2" has a port and no password.
_USER = re.compile(r"(?<=://)(?:[^/:@\s]*:(?!\d+/)[^@]*@(?:[^/]*@)?|[^/\s]*@)")


def without_credentials(url: str) -> str:
    return _USER.sub("", url)
