"""nginx in front of a server, under a path prefix."""

import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.programs import require
from tests.support.waiting import until

CONFIG = """
daemon off; master_process off; pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path unused; uwsgi_temp_path unused; scgi_temp_path unused;
    server { listen 127.0.0.1:%d; location / { return 404; } %s }
}
"""


@contextmanager
def nginx(directory: Path, port: int, locations: str) -> Iterator[str]:
    """Yields the proxy's address. It answers 404 outside `locations`."""
    directory.mkdir(exist_ok=True)
    (directory / "nginx.conf").write_text(CONFIG % (port, locations))

    def listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([require("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            until(listening, 30, "nginx to listen")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
