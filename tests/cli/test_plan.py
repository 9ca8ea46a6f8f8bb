import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from gpumuster.cli.main import main

CLUSTER = """
nodes:
  - {name: head}
  - {name: "n[1-2]", gpus: 2, topology: {nvlink_domain: rack-a}}
  - {name: n10, gpus: 2, unhealthy: [1], used: [{by: "[red]x", gpu: {0: 0.3}}]}
"""
JOB = """
name: grpo
roles:
  train: {ranks: 4, gpu: 0.6}
  rollout: {ranks: 2, gpu: 0.3, colocate: train}
  log: {ranks: 2, gpu: 0, nodes: head}
"""
ARGUMENTS = ["plan", "job.yaml", "--cluster", "cluster.yaml"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cluster.yaml").write_text(CLUSTER)
    Path("job.yaml").write_text(JOB)


def test_the_map_in_a_pipe(capsys):
    assert main(ARGUMENTS) == 0
    assert capsys.readouterr().out.splitlines() == [
        "grpo fits: 8 ranks on 4 GPUs of 3 nodes",
        "",
        "  head          no GPU: log 0-1",
        "  n1    rack-a  0:train 0 + rollout 0  1:train 1 + rollout 1",
        "  n2    rack-a  0:train 2              1:train 3",
        "  n10   ?       0:([red]x 0.3)         1:unhealthy",
    ]


@pytest.mark.parametrize(("no_color", "is_coloured"), [("", True), ("1", False)])
def test_the_map_is_in_colour_on_a_terminal(no_color, is_coloured):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": no_color}
    subprocess.run([sys.executable, "-m", "gpumuster", *ARGUMENTS], stdout=theirs, env=env, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert "train 0" in shown
    assert ("\033[36mtrain 0\033[0m" in shown) == ("\033" in shown) == is_coloured


def test_the_map_of_a_large_cluster_stays_short(capsys):
    Path("cluster.yaml").write_text("nodes: [{name: 'n[1-2000]', gpus: 8}]")
    Path("job.yaml").write_text("roles: {train: {ranks: 8000}}")
    assert main(ARGUMENTS) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 60 and "  ... n[21-996]; --json lists all" in lines
    assert lines[-1].endswith("7:train 7999")


def test_a_refusal_is_status_1_with_its_causes(capsys):
    Path("job.yaml").write_text("roles: {train: {ranks: 5}}")
    assert main(ARGUMENTS) == 1
    assert "does not fit (busy)" in capsys.readouterr().out
    assert main([*ARGUMENTS, "--json"]) == 1
    cause = json.loads(capsys.readouterr().out)["causes"][0]
    assert list(cause) == ["code", "text", "role", "nodes", "holders"]
    assert (cause["code"], cause["role"], cause["holders"]) == ("gpu_count", "train", ["[red]x"])


def test_bad_input_is_status_2_with_file_field_and_cause(capsys):
    Path("job.yaml").write_text("roles: {train: {ranks: 1, gpu: 1.5}}")
    text = "job.yaml: roles.train.gpu: 1.5 is neither a share of one GPU (up to 1) nor a whole number of GPUs"
    assert main(ARGUMENTS) == 2
    assert capsys.readouterr() == ("", f"muster: {text}\n")
    assert main([*ARGUMENTS, "--json"]) == 2
    error = {"code": "bad_input", "text": text, "file": "job.yaml", "field": "roles.train.gpu"}
    assert json.loads(capsys.readouterr().out) == {"version": 1, "error": error}


def test_an_error_cannot_steer_the_terminal(capsys):
    Path("job.yaml").write_text('"\\e[2J": 1')
    assert main(ARGUMENTS) == 2
    assert "\\x1b[2J: unknown field" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("paln", "did you mean 'plan'?"),
        ("plan", "required: JOB"),
        ("plan job.yaml --clutser x", "did you mean '--cluster'?"),
        ("plan job.yaml --cluster cluster.yaml --address a:1", "neither --address nor --topology"),
        ("plan job.yaml --address head", "expected the head node's HOST:PORT"),
    ],
)
def test_bad_usage_is_status_2(capsys, arguments, message):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
