"""What runs inside an agent: it sends content-free spans to spanwatch, and stops a run when told to.

gevent may patch the standard library after we are imported. So write `queue.SimpleQueue()`, and import no name from
`queue`, `threading`, `socket`, `selectors` or `time`: the original would block every greenlet.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spanwatch.agent.asgi import WatchMiddleware as WatchMiddleware
    from spanwatch.agent.run.run import Run as Run
    from spanwatch.agent.run.run import current_run as current_run
    from spanwatch.agent.transport.kafka import KafkaSpanExporter as KafkaSpanExporter
    from spanwatch.agent.transport.record_options import RecordOptions as RecordOptions
    from spanwatch.agent.transport.signals import RunKilled as RunKilled
    from spanwatch.agent.watch import Budget as Budget
    from spanwatch.agent.watch import Watch as Watch
    from spanwatch.agent.watch import connect as connect
else:
    # Each name is loaded when it is asked for. A hook starts for every tool call, and needs none of them.
    _MODULES = {
        "Budget": "watch",
        "KafkaSpanExporter": "transport.kafka",
        "RecordOptions": "transport.record_options",
        "Run": "run.run",
        "RunKilled": "transport.signals",
        "Watch": "watch",
        "WatchMiddleware": "asgi",
        "connect": "watch",
        "current_run": "run.run",
    }
    __all__ = [name for name in _MODULES if name != "KafkaSpanExporter"]  # which needs an extra

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
