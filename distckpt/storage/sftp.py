"""SFTP, through fsspec and paramiko, which by themselves wait for ever and never reconnect."""

import socket
from contextlib import suppress
from typing import Any

from distckpt.storage import eventloop
from distckpt.storage.generic import FsspecStorage
from distckpt.storage.retry import Fault, Kind


class SFTPStorage(FsspecStorage):
    def _connect(self, options: dict[str, Any]) -> Any:
        silence = min(eventloop.SILENCE, self._patience()) if self.timeout else eventloop.SILENCE
        fs = super()._connect({"timeout": silence, "channel_timeout": silence} | options)
        fs.ftp.get_channel().settimeout(silence)
        with suppress(AttributeError, OSError):  # through a proxy command there is no socket
            # Each 32 KiB would otherwise wait 40 ms for a delayed acknowledgement.
            fs.client.get_transport().sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return fs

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
