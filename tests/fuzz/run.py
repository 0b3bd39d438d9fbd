"""Fuzzes one parser with atheris: python -m tests.fuzz.run protobuf|json|files|values [-max_total_time=600]"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["spanwatch"]):
    from tests.fuzz.targets import TARGETS, seeds

if __name__ == "__main__":
    program, target, *options = sys.argv
    corpus = Path(tempfile.mkdtemp(prefix=f"spanwatch-fuzz-{target}-"))
    for number, seed in enumerate(seeds(target)):
        (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup([program, str(corpus), f"-artifact_prefix={corpus}/", "-timeout=5", *options], TARGETS[target])
    atheris.Fuzz()
