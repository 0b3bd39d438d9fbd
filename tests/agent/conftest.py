import ssl
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from spanwatch.agent import connect
from tests.agent.shop import Shop
from tests.agent.stand_in import StandIn
from tests.support.programs import require
from tests.support.server import Server


class Certificate(NamedTuple):
    path: Path
    key: Path

    def trust(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self.path)


@pytest.fixture
def certificate(tmp_path):
    made = Certificate(tmp_path / "certificate.pem", tmp_path / "key.pem")
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = [require("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run([*command, "-keyout", made.key, "-out", made.path], check=True, capture_output=True)
    return made


@pytest.fixture(scope="session")
def plain_server(tmp_path_factory):
    """For tests that need no settings, and whose orders concern only runs of their own."""
    server = Server(tmp_path_factory.mktemp("server")).start()
    yield server
    server.kill()


@pytest.fixture
def stand_in():
    with StandIn() as server:
        yield server


@pytest.fixture
def shop():
    shop = Shop()
    yield shop
    shop.provider.shutdown()


@pytest.fixture
def watch(stand_in, shop):
    with connect(stand_in.url, service="shop-agent", provider=shop.provider) as watch:
        assert watch.ready(30)
        yield watch
