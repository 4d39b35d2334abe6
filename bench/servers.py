"""Stores on loopback, for the benchmarks and the tests: a web server that can misbehave, and SeaweedFS for S3."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

HOST = "127.0.0.1"


def free_ports(count: int) -> list[int]:
    """Ports that nothing listens on now."""
    sockets = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


class WebServer:
    """Serves a folder, with index pages, ranges and ETags, from a thread. It can be stopped and started again.

    `fault` is given each request's method, target and headers. It may return a status, "cut" or "hang".
    """

    def __init__(self, root: Path, delay: float = 0, ranges: bool = True, etags: bool = True, port: int = 0) -> None:
        self.root, self.delay, self.ranges, self.etags, self.port = root, delay, ranges, etags, port
        self.fault: Callable[[str, str, dict[str, str]], int | str | None] = lambda *_: None
        self.requests: Counter[tuple[str, str]] = Counter()
        """By method and path."""
        self.bytes_sent = self.most_at_once = self._at_once = 0
        self._loop, self._clients = asyncio.new_event_loop(), set[asyncio.StreamWriter]()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.start()

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def start(self) -> None:
        starting = asyncio.start_server(self._serve, HOST, self.port, backlog=1024, reuse_address=True)
        self._server = asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        self.port = self._server.sockets[0].getsockname()[1]

    def stop(self) -> None:
        """Refuse connections and drop those that are open. A `fault` may call this."""

        def drop() -> None:
            self._server.close()
            for client in self._clients:
                client.transport.abort()
            stopped.set()

        stopped = threading.Event()
        self._loop.call_soon_threadsafe(drop)
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self._loop:
                return
        stopped.wait()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients.add(writer)
        with suppress(OSError, EOFError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                method, target, _ = first.split()
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                self.requests[method, unquote(target.partition("?")[0])] += 1
                self._at_once += 1
                self.most_at_once = max(self.most_at_once, self._at_once)
                await asyncio.sleep(self.delay)
                self._at_once -= 1
                if (fault := self.fault(method, target, headers)) == "hang":
                    await reader.read()
                    break
                status, fields, body = (fault, {}, b"") if isinstance(fault, int) else self.answer(target, headers)
                head = "".join(
                    f"{name}: {value}\r\n" for name, value in {"Content-Length": len(body), **fields}.items()
                )
                body = b"" if method == "HEAD" else body[: len(body) // 2] if fault == "cut" else body
                self.bytes_sent += len(body)
                writer.write(f"HTTP/1.1 {status} -\r\n{head}\r\n".encode() + body)
                await writer.drain()
                if fault == "cut":
                    break
        self._clients.discard(writer)
        writer.close()

    def answer(self, target: str, headers: dict[str, str]) -> tuple[int, dict[str, Any], bytes]:
        """The status, headers and body for a request."""
        name = unquote(target.partition("?")[0])
        path = self.root / name.lstrip("/")
        if ".." in path.parts or not path.exists():
            return 404, {}, b""
        if path.is_dir():
            if not name.endswith("/"):
                return 301, {"Location": target + "/"}, b""
            links = ["../", "?C=N;O=D", *(quote(one.name) + "/" * one.is_dir() for one in path.iterdir())]
            return 200, {"Content-Type": "text/html"}, "".join(f'<a href="{escape(x)}">x</a>' for x in links).encode()
        status = path.stat()
        fields = {"ETag": f'"{status.st_mtime_ns:x}"'} if self.etags else {}
        if not (self.ranges and "range" in headers):
            return 200, fields, path.read_bytes()
        start, last = map(int, headers["range"].removeprefix("bytes=").split("-"))
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(last + 1 - start)
        fields["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{status.st_size}"
        return (206, fields, body) if body else (416, {}, b"")


class SeaweedFS:
    """An S3 server that keeps its data in `folder`. It needs the program `weed`, and can be stopped and started."""

    def __init__(self, folder: Path) -> None:
        self._folder, ports = folder, free_ports(8)
        self.endpoint = f"http://{HOST}:{ports[0]}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        user = {
            "name": "test",
            "credentials": [{"accessKey": "test", "secretKey": "test-secret"}],
            "actions": ["Admin"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        self._command = ["weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}", f"-ip={HOST}"]
        self._command += [f"-ip.bind={HOST}", "-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=50"]
        self._command += ["-master.volumeSizeLimitMB=256", *(f"-{name}={port}" for name, port in zip(names, ports))]
        self.start()

    def files(self) -> Any:
        """An fsspec file system on this server."""
        import s3fs

        config = {"retries": {"total_max_attempts": 4}, "read_timeout": 10}  # a young server fails some writes
        options = {"skip_instance_cache": True, "use_listings_cache": False, "config_kwargs": config}
        return s3fs.S3FileSystem(key="test", secret="test-secret", endpoint_url=self.endpoint, **options)

    def start(self) -> None:
        """Return once it stores and gives back a file."""
        with (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log)
        files, deadline = self.files(), time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(Exception):
                files.makedirs("data", exist_ok=True)
                files.pipe("data/.ready", b"ready" * 1000)
                if files.cat("data/.ready"):
                    return
            time.sleep(0.2)
        self.stop()
        raise RuntimeError(f"SeaweedFS did not start; see {self._folder / 'log'}")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


if __name__ == "__main__":  # FOLDER DELAY: print the URL, and serve until standard input closes
    print(WebServer(Path(sys.argv[1]), float(sys.argv[2])).url, flush=True)
    sys.stdin.read()
