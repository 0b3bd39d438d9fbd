import pytest


@pytest.fixture
def hurry(tmp_path):
    """Shortens timers that have no setting, in the servers of `serve`: hurry("kafka.worker", TICK_SECONDS=0.25)."""

    def shorten(module: str, **seconds: float) -> None:
        with (tmp_path / "sitecustomize.py").open("a") as file:
            print(f"import spanwatch.streams.{module} as module", file=file)
            for name, value in seconds.items():
                print(f"assert module.{name}\nmodule.{name} = {value}", file=file)

    return shorten
