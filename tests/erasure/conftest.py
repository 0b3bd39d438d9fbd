from tests.hosts.conftest import forked_servers  # noqa: F401
