"""An HTTP proxy on loopback that stands before a test's own server and spoils chosen requests."""

import http.client
import socket
import ssl
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit
from xml.sax.saxutils import escape


@dataclass
class Rule:
    fault: object
    matching: str
    times: float


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream, certificate=None):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.upstream = urlsplit(upstream).netloc
        self.endpoint = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.rules, self.requests = [], []
        self.lock, self.closing = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def spoil(self, fault, matching="", times=float("inf")):
        """Give `fault(exchange)` the next requests whose "METHOD target range" contains `matching`."""
        self.rules.append(Rule(fault, matching, times))

    def count(self, matching):
        return sum(matching in request for request in self.requests)

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # clients hang up on the requests that they abandon


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers["Transfer-Encoding"] == "chunked":
            del self.headers["Transfer-Encoding"]
            while size := int(self.rfile.readline(), 16):
                self.body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        request = f"{self.command} {self.path} {self.headers.get('Range', self.headers.get('Content-Range'))}"
        with self.server.lock:
            self.server.requests.append(request)
            rule = next((rule for rule in self.server.rules if rule.times and rule.matching in request), None)
            if rule:
                rule.times -= 1
        (rule.fault if rule else pass_on)(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def forward(self):
        connection = http.client.HTTPConnection(self.server.upstream, timeout=60)
        try:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            connection.request(self.command, self.path, self.body, headers)
            reply = connection.getresponse()
            return reply.status, reply.getheaders(), reply.read()
        finally:
            connection.close()

    def reply(self, status, headers, body, send=None):
        self.send_response_only(status)
        headers = {name.title(): value for name, value in headers}
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if name not in ("Connection", "Transfer-Encoding"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body[:send])

    def log_message(self, *args):
        pass


class Relay:
    """A TCP relay on loopback before a test's own server, whose connections can be cut or fall silent."""

    def __init__(self, port):
        self._upstream, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.cut_after, self._sockets, self._muted = float("inf"), [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def mute(self):
        self._muted.update(self._sockets)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()
        for each in (self._listener, *self._sockets):
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                pair = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._upstream))
                self._sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self.cut_after -= len(data)
                if self.cut_after < 0:
                    self.cut_after = float("inf")
                    self.cut()
                if source not in self._muted:
                    target.sendall(data)


def pass_on(exchange):
    exchange.reply(*exchange.forward())


def refuse(status, code="", message="refused by the test", retry_after=None):
    """`message` may quote the request's {headers}, as real servers do."""

    def fault(exchange):
        text = escape(message.format(headers=exchange.headers))
        headers = [("Content-Type", "application/xml"), ("x-ms-error-code", code)]
        headers += [("Retry-After", retry_after)] * bool(retry_after)
        exchange.reply(
            status, headers, f"<Error><Code>{code}</Code><Message>{text}</Message></Error>".encode()
        )

    return fault


def answer_nothing(exchange):
    exchange.reply(200, [], b"")


def reset(exchange):
    exchange.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    exchange.close_connection = True
    exchange.connection.close()


def lose_the_reply(exchange):
    exchange.forward()
    reset(exchange)


def cut_the_reply(exchange):
    status, headers, body = exchange.forward()
    exchange.reply(status, headers, body, send=len(body) // 2)
    exchange.close_connection = True


def hang(exchange):
    exchange.server.closing.wait()


def wait_for_others(count):
    """Pass requests on only once `count` of them are under way together."""
    barrier = threading.Barrier(count, timeout=20)

    def fault(exchange):
        barrier.wait()
        pass_on(exchange)

    return fault
