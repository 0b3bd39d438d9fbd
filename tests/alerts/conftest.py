import threading

import pytest

from tests.alerts.live import Sink


@pytest.fixture
def sink():
    with Sink() as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()
