import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from duly.delivery import messages
from duly.rpc import delivery_pb2 as pb

ROOT = Path(__file__).parents[2]


def generated(root):
    return {path.name: path.read_text() for path in (root / "duly/rpc").glob("*_pb2*")}


def test_the_generated_code_is_not_stale(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Isrc"]
    subprocess.run([*protoc, *outputs, "duly/rpc/delivery.proto"], cwd=ROOT, check=True)
    assert generated(ROOT / "src") == generated(tmp_path), "run `make proto`"


def test_the_extra_asks_for_the_versions_that_the_generated_code_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    code = "".join(generated(ROOT / "src").values())
    grpcio = re.search(r"GRPC_GENERATED_VERSION = '(.+)'", code)[1]
    protobuf = re.search(r"Protobuf Python Version: (.+)", code)[1]
    needed = {f"grpcio>={grpcio}", f"protobuf>={protobuf}"}
    assert needed <= set(project["optional-dependencies"]["grpc"])


@pytest.mark.parametrize("name", ["Receipt", "MessageStatus", "Try"])
def test_an_answer_has_the_fields_that_it_has_over_http(name):
    assert set(getattr(pb, name).DESCRIPTOR.fields_by_name) == set(
        getattr(messages, name).model_fields
    )
