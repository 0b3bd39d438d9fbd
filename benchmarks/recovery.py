"""How soon detection resumes after a worker's death, and how soon bad requests are refused:
python -m benchmarks.recovery"""

import gzip
import resource
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.subjects import spanwatch_servers
from benchmarks.table import Table, at_most
from tests.support.broker import Broker
from tests.support.samples import looping, produce

PROBES = 64  # enough to reach every partition of the input and of the steps


def deaths(kafka: str) -> None:
    table = Table("A worker of three dies", "Worker", "Seconds until every looping run is killed again", "Target")
    with spanwatch_servers("[fuse]\nenabled = false", kafka, workers=3) as workers:
        for number, victim in enumerate(workers):
            role = "the control process" if "control process" in victim.log.read_text() else "another"
            time.sleep(5)
            victim.kill()
            died, traces = time.monotonic(), [looping() for _ in range(PROBES)]
            produce(kafka, victim.env["SPANWATCH_KAFKA__INPUT_TOPIC"], [trace.protobuf() for trace in traces])
            if not all(workers[number - 1].signal(trace.trace_id, 100, "kill") for trace in traces):
                raise RuntimeError("a run was never killed")
            table.row(role, f"{(seconds := time.monotonic() - died):.1f}", at_most(seconds, 15, " s"))
            victim.log.write_text("")
            victim.start()


def refusals() -> None:
    nested = b'{"resourceSpans":[{"resource":{"attributes":[{"key":"a","value":' + b'{"arrayValue":{"values":[' * 10**6
    requests = {
        "A gzip bomb of 10 GB": (gzip.compress(bytes(10**7)) * 1000, {"Content-Encoding": "gzip"}),
        "JSON nested a million deep": (nested, {}),
        "A body of 100 MB": (bytes(10**8), {}),
    }
    table = Table("Refusals, with 200 MB of memory to spare", "Request", "Status", "Seconds", "Target")
    with spanwatch_servers("") as [server]:
        time.sleep(1)
        cap = psutil.Process(server.process.pid).memory_info().vms + 200 * 2**20
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (cap, cap))
        for name, (body, headers) in requests.items():
            start = time.monotonic()
            answer = server.request("POST", "/v1/traces", body, {"Content-Type": "application/json"} | headers)
            table.row(
                name, str(answer.status), f"{(seconds := time.monotonic() - start):.2f}", at_most(seconds, 1, " s")
            )


if __name__ == "__main__":
    refusals()
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder)) as broker:
        deaths(broker.address)
