import pytest

from spanwatch.agent import connect
from tests.agent.shop import Shop
from tests.agent.stand_in import StandIn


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
