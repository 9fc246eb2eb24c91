"""An HTTP server on 127.0.0.1 for tests, examples and races. It serves a folder or stands in front of an S3 server,
counts what is fetched, and can be slow or faulty."""

import contextlib
import http.client
import os
import re
import socket
import struct
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import unquote, urlsplit

Reply = tuple[int, dict[str, str], bytes]


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    sent: int  # Bytes of the body


class ShardServer(ThreadingHTTPServer):
    """Set `fault` to a function of the method and path that returns None, a status code, "reset", "cut", "stall",
    "ignore ranges", "no length", "no version" or a whole reply."""

    request_queue_size = 512

    def __init__(
        self,
        origin: str | Path | int,  # A folder, or the port of a server on 127.0.0.1
        delay: float = 0,  # Seconds before each reply
        rate: float | None = None,  # Bytes a second on each connection
    ) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.origin, self.delay, self.rate = origin, delay, rate
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[Request] = []
        self.fault: Callable[[str, str], int | str | Reply | None] = lambda method, path: None
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def bytes_sent(self) -> int:
        return sum(request.sent for request in self.requests)

    def close(self) -> None:
        self.closed.set()
        self.shutdown()
        self.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Handler(BaseHTTPRequestHandler):
    server: ShardServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def from_folder(self, folder: Path) -> Reply:
        path = folder / unquote(urlsplit(self.path).path).lstrip("/")
        if ".." in path.parts or not path.is_file():
            return 404, {}, b""
        with open(path, "rb") as file:
            stat = os.fstat(file.fileno())
            size, tag = stat.st_size, f'"{stat.st_mtime_ns:x}-{stat.st_size:x}"'
            headers = {"ETag": tag, "Accept-Ranges": "bytes", "Last-Modified": self.date_time_string(stat.st_mtime)}
            if self.headers.get("If-Match", tag) != tag:
                return 412, {}, b""
            if self.command == "HEAD":
                return 200, headers | {"Content-Length": str(size)}, b""
            if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
                return 200, headers, file.read()
            start, stop = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
            if start >= size:
                return 416, {}, b""
            file.seek(start)
            return 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}, file.read(stop - start)

    def from_server(self, port: int) -> Reply:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(self.command, self.path, headers=dict(self.headers.items()))
            reply = connection.getresponse()
            headers = {name.title(): value for name, value in reply.getheaders() if name != "Transfer-Encoding"}
            return reply.status, headers, reply.read()

    def do_GET(self) -> None:
        server = self.server
        fault = server.fault(self.command, urlsplit(self.path).path)
        self.close_connection = fault in ("reset", "cut", "stall", "no length") or server.closed.is_set()
        if fault == "reset" or server.closed.is_set():
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            return
        if fault in ("ignore ranges", "no length"):
            del self.headers["Range"]
        time.sleep(server.delay)
        reply: Reply
        if isinstance(fault, int):
            reply = fault, {}, b""
        elif isinstance(fault, tuple):
            reply = fault
        elif isinstance(server.origin, int):
            reply = self.from_server(server.origin)
        else:
            reply = self.from_folder(Path(server.origin))
        status, headers, body = reply
        self.send_response_only(status)
        left_out = ["Content-Length"] if fault == "no length" else ["ETag", "Last-Modified"] * (fault == "no version")
        for name, value in ({"Content-Length": str(len(body))} | headers).items():
            if name not in left_out:
                self.send_header(name, value)
        view = memoryview(body)[: len(body) // 2 if fault in ("cut", "stall") else None]
        server.requests.append(Request(self.command, self.path, self.headers["Range"], len(view)))
        self.end_headers()
        began = time.monotonic()
        for start in range(0, len(view), 1 << 19):
            piece = view[start : start + (1 << 19)]
            if server.rate:
                time.sleep(max(0, began + (start + len(piece)) / server.rate - time.monotonic()))
            self.wfile.write(piece)
        if fault == "stall":
            server.closed.wait(60)

    do_HEAD = do_GET
