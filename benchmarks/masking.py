"""Measures what masking misses, and what it takes from ordinary text.

    python -m benchmarks.masking SECRETS.jsonl RUNS.jsonl.xz...

Each line of SECRETS has a `text` and the `secrets` in it. Each line of RUNS has `steps`, whose texts hold no secret.
"""

import json
import lzma
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path

from spanwatch.recording.masking import PLACEHOLDER, Masking, RunMask
from spanwatch.recording.parts import Excerpt, Note, RecordingPart

LEAK = 8  # a secret has leaked if this many of its characters in a row are left, beyond a provider's prefix
RUNS_OF_A_FILE = 25
PREFIX = re.compile(r"\A(?:https?://[^/]+/[a-z]+/|[A-Za-z]+[_.:-])")


def mask(text: str) -> str:
    part = RecordingPart("a" * 32, "", "", [Excerpt("model", "b" * 16, 0, 0, [Note("user", text)])])
    return RunMask(Masking(), "salt").apply(part).excerpts[0].notes[0].text or ""


def leaks(text: str, secret: str) -> bool:
    secret, left = PREFIX.sub("", secret), mask(text)
    return SequenceMatcher(None, secret, left, autojunk=False).find_longest_match().size >= min(LEAK, len(secret))


def ordinary(path: str) -> Iterator[str]:
    with lzma.open(path, "rt") as lines:
        for line in islice(lines, 0, 2 * RUNS_OF_A_FILE, 2):
            for step in json.loads(line)["steps"]:
                values = (step.get(field) for field in ("text", "arguments", "result"))
                yield from (one if isinstance(one, str) else json.dumps(one) for one in values if one)


def main(secrets: str, *runs: str) -> None:
    cases = [case for case in map(json.loads, Path(secrets).read_text().splitlines()) if case.get("secrets")]
    missed = sum(any(leaks(case["text"], secret) for secret in case["secrets"]) for case in cases)
    print(f"{len(cases) - missed:,} of {len(cases):,} texts with a secret are masked")
    texts = {text for path in runs for text in ordinary(path)}
    began = time.process_time()
    kinds = Counter(kind for text in texts for kind in {one[1:-8] for one in PLACEHOLDER.findall(mask(text))})
    megabytes = sum(map(len, texts)) / 1e6
    print(f"{len(texts):,} ordinary texts, {megabytes:.1f} MB, {(time.process_time() - began) / megabytes:.2f} s a MB")
    for kind, count in kinds.most_common():
        print(f"  {count / len(texts):.2%} have a {kind} placeholder")


if __name__ == "__main__":
    main(*sys.argv[1:])
