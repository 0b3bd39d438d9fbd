"""spanwatch-agent: a subset of the same source that needs none of the server's libraries."""

import json
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import packages_distributions

import pytest

from tests.docs import ROOT
from tests.support.programs import require

PACKAGE = ROOT / "packages" / "spanwatch-agent"
PARTS = ("agent", "content", "protocol", "recording", "spans")
USE = """
import json, sys
import opentelemetry.sdk.trace.export
before = set(sys.modules)
from spanwatch.agent import connect

with connect(sys.argv[1]) as watch, watch.run("refund"):
    pass
print(json.dumps([name for name in sys.modules if name not in before]))
"""


def test_it_imports_only_its_own_parts_and_what_it_declares(stand_in):
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", USE, stand_in.url]))
    assert {name.split(".")[1] for name in loaded if name.startswith("spanwatch.")} == set(PARTS) - {"recording"}
    outside = {name.partition(".")[0] for name in loaded} & packages_distributions().keys()
    declared = {"google", "msgspec", "opentelemetry", "websockets", "xxhash"}
    assert outside - {"spanwatch", "typing_extensions"} == declared


def test_it_keeps_in_step_with_the_whole():
    part, whole = (tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (PACKAGE, ROOT))
    assert (part["version"], part["requires-python"]) == (whole["version"], whole["requires-python"])
    assert set(part["dependencies"]) <= set(whole["dependencies"])


@pytest.mark.slow
@pytest.mark.parametrize("source", ["path", "git"])
def test_it_installs_and_works_alone(source, tmp_path, stand_in):
    target = str(PACKAGE)
    if source == "git":
        copy = tmp_path / "repository"
        for folder in ("spanwatch", "packages"):
            shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "LICENSE", copy)
        git = [require("git"), "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            subprocess.run([*git, *command], check=True)
        target = f"git+{copy.as_uri()}#subdirectory=packages/spanwatch-agent"
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "-q", target], check=True)

    subprocess.run([python, "-c", USE, stand_in.url], cwd=tmp_path / "env", check=True, capture_output=True)
    assert [span["name"] for span in stand_in.spans()] == ["refund"]
    [packages] = (tmp_path / "env" / "lib").glob("*/site-packages")
    assert {path.name for path in (packages / "spanwatch").glob("[a-z]*")} == {*PARTS, "py.typed"}
    assert not any((packages / name).exists() for name in ("faust", "river", "scipy", "pydantic", "aiokafka"))
    kafka = "from spanwatch.agent import connect; connect('kafka://127.0.0.1:1')"
    done = subprocess.run([python, "-c", kafka], cwd=tmp_path / "env", capture_output=True, text=True)
    assert "install spanwatch-agent[kafka]" in done.stderr
