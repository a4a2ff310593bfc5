"""SFTP, through fsspec and paramiko, which by themselves wait for ever and never reconnect."""

import socket
from contextlib import suppress
from typing import Any

from distckpt.storage import eventloop
from distckpt.storage.generic import FsspecStorage
from distckpt.storage.retry import NO_SAFE_REPLACE, Fault, FaultError, Kind


class SFTPStorage(FsspecStorage):
    def _connect(self, options: dict[str, Any]) -> Any:
        silence = min(eventloop.SILENCE, self._patience()) if self.timeout else eventloop.SILENCE
        fs = self._log_in({"timeout": silence, "channel_timeout": silence} | options)
        fs.ftp.get_channel().settimeout(silence)
        with suppress(AttributeError, OSError):  # through a proxy command there is no socket
            # Each 32 KiB would otherwise wait 40 ms for a delayed acknowledgement.
            fs.client.get_transport().sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return fs

    def _log_in(self, options: dict[str, Any]) -> Any:
        """paramiko has one error for a lost connection and for a key that it cannot use, or none at all."""
        from paramiko import SSHException, Transport

        made = []

        def connection(*args: Any, **kwargs: Any) -> Any:
            made.append((options.get("transport_factory") or Transport)(*args, **kwargs))
            return made[-1]

        try:
            return super()._connect(options | {"transport_factory": connection})
        except Exception as error:
            refused = any(
                each.is_active() and each.initial_kex_done and not each.is_authenticated() for each in made
            )
            for each in made:
                each.close()
            if refused and isinstance(error, SSHException):
                raise FaultError(Kind.LASTING, f"could not log in: {error}") from None
            raise

    def _move(self, source: str, target: str) -> None:
        """Without OpenSSH's extension there is only the protocol's own rename, which replaces nothing."""
        with self._connection() as fs:
            try:
                fs.mv(source, target)
            except OSError as error:
                if type(error) is not OSError or error.errno is not None or self._is_offline(fs):
                    raise
                if fs.exists(target):
                    raise FaultError(NO_SAFE_REPLACE[0], f"{NO_SAFE_REPLACE[1]} ({error})") from None
                fs.ftp.rename(source, target)

    def _is_offline(self, fs: Any) -> bool:
        channel = fs.ftp.get_channel()
        return bool(channel.closed or not channel.get_transport().is_active())

    def _disconnect(self, fs: Any) -> None:
        with suppress(Exception):
            fs.client.close()

    def _judge(self, error: BaseException) -> Fault:
        from paramiko import AuthenticationException, BadHostKeyException, SSHException
        from paramiko.ssh_exception import NoValidConnectionsError

        fault = super()._judge(error)
        lost = isinstance(error, SSHException | NoValidConnectionsError)
        refused = isinstance(error, AuthenticationException | BadHostKeyException)
        return Fault(Kind.PASSING, fault.reason) if lost and not refused else fault
