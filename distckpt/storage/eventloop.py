"""The thread on which s3fs, gcsfs and adlfs make our requests.

fsspec's own loop will not do: it hands work to a ThreadPoolExecutor, which refuses any once the
interpreter is exiting, and that is when the last background save is still being written.
"""

import asyncio
import concurrent.futures
import os
import selectors
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

REQUEST_DEADLINE = 300.0
"""Seconds for one request. The clients' own timeouts miss a server that stops taking an upload."""
SILENCE = 30.0
"""Seconds for which a connection may carry nothing before another is tried."""


class Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        # A forked child would share epoll's state, and could take our sockets out of it.
        super().__init__(selectors.PollSelector())
        self.clients: dict[str, Any] = {}
        # What would be logged are the abandoned requests' errors, which may quote credentials.
        self.set_exception_handler(lambda loop, context: None)

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        """Run it here and now: these are reads from memory."""
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        return await off_the_loop(partial(socket.getaddrinfo, host, port, **hints))


async def off_the_loop(call: Callable[[], T]) -> T:
    """Make a call that may block for long, without holding up other requests or any deadline."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="distckpt-lookup", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no threads once it is exiting
        run()
    return await asyncio.wrap_future(future)


_loops: dict[int, Loop] = {}


def this_loop() -> Loop:
    """This process's loop. Those inherited through a fork are kept, so that nothing closes their sockets."""
    if os.getpid() not in _loops:
        loop = Loop()
        threading.Thread(target=loop.run_forever, name="distckpt-requests", daemon=True).start()
        if _loops.setdefault(os.getpid(), loop) is not loop:  # another thread was quicker
            loop.call_soon_threadsafe(loop.stop)
    return _loops[os.getpid()]


def submit(request: Callable[[], Awaitable[T]]) -> Future[T]:
    async def started() -> T:
        return await request()

    return asyncio.run_coroutine_threadsafe(started(), this_loop())


def wait(future: Future[T], seconds: float) -> T:
    """The deadline is kept by the waiting thread, so it holds even while something blocks the loop."""
    try:
        return future.result(min(seconds, REQUEST_DEADLINE))
    except (asyncio.TimeoutError, concurrent.futures.TimeoutError):  # not the built-in before Python 3.11
        raise TimeoutError("the server did not answer in time") from None
    finally:
        future.cancel()
