import json
import sys
from pathlib import Path

import pytest

from gpumuster.cli.main import main

NODES = "sn,cpu_milli,memory_mib,gpu,model\nn1,16000,65536,2,T4\nn2,32000,65536,2,G2\n"
PODS = (
    "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos\n"
    "a,4000,1024,2,1000,G2|A10,LS\n"
    "b,1500,1024,1,600,,LS\n"
    "c,1500,1024,1,600,,BE\n"
    "d,1500,1024,1,600,,BE\n"
    "é,20000,1024,0,0,,BE\n"
)
PLACEMENTS = "pod,node,gpus\na,n2,0|1\nb,n1,0\nc,n1,1\nd,,\né,n2,\n"
JOBS = "job_id,submission_time,duration,num_gpu\nlate,30,60,2\nearly,0,120,4\n"
RACK = "nodes:\n- {name: 'n[1-2]', gpus: 2, topology: {nvlink_domain: r}}\n"
FILES = ["--nodes", "nodes.csv", "--pods", "pods.csv"]


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # The command takes the logger over.
    monkeypatch.setattr("gpumuster.cli.main._log_to_stderr", lambda: None)
    for name, text in {"nodes.csv": NODES, "pods.csv": PODS, "jobs.csv": JOBS, "rack.yaml": RACK}.items():
        Path(name).write_bytes(text.encode())
    return lambda *arguments: (main(["simulate", *arguments]), *capsys.readouterr())


def test_the_report_and_the_placements(simulate):
    assert simulate(*FILES, "--placements", "out.csv") == (
        0,
        "5 pods on 2 nodes with 4 GPUs, in file order\n\n"
        "                                 muster\n"
        "  GPU asked for                  95.00%\n"
        "  allocated at the end           80.00%\n"
        "    left in gaps on shared GPUs  20.00%\n"
        "  pods refused                   1 of 5\n",
        "muster: replaying muster\n",
    )
    assert Path("out.csv").read_bytes().decode() == PLACEMENTS


def test_json_compares_policies_over_seeds_on_a_cluster_file(simulate):
    flags = ["--load", "1.3", "--seeds", "4", "--policy", "all", "--json"]
    document = json.loads(simulate("--nodes", "rack.yaml", "--pods", "pods.csv", *flags)[1])
    assert [result["policy"] for result in document["results"]] == ["muster", "fgd", "best-fit", "ray"]
    for result in document["results"]:
        assert (len(result["allocated"]["by_seed"]), len(result["curve"])) == (4, 131)
        assert result["allocated"]["mean"] + sum(result["stranded"].values()) == pytest.approx(100, abs=0.01)


def test_timed_jobs_are_taken_in_order_of_submission(simulate):
    status, out, _ = simulate("--nodes", "rack.yaml", "--jobs", "jobs.csv")
    assert status == 0
    assert "wait of all jobs, p95 1m30s 1m30s" in " ".join(out.split())


def test_the_plot_names_each_policy(simulate):
    pytest.importorskip("matplotlib")
    assert simulate(*FILES, "--policy", "muster,fgd", "--plot", "curves.svg")[0] == 0
    assert all(f"<!-- {policy} -->" in Path("curves.svg").read_text() for policy in ("muster", "fgd"))


def test_a_plot_without_matplotlib_is_refused_before_the_replay(simulate, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, _, said = simulate(*FILES, "--plot", "curves.png")
    assert (status, said) == (2, "muster: --plot: needs matplotlib: pip install 'gpumuster[plot]'\n")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("sep=;\n" + text.replace(",", ";")).encode(),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace(",", " , ").encode(),
        lambda text: text.replace("cpu_milli", "CPU Milli").replace("gpu", "GPU").encode(),
        lambda text: ("Our cluster, in May\n\n" + text.replace("\n", "\n\n,,,\n")).encode(),
        lambda text: ('"' + text.strip().replace(",", '","').replace("\n", '",\n"') + '"').encode(),
        lambda text: text.replace("000,", "000.0,").encode(),
    ],
)
def test_csv_reads_the_same_however_it_was_saved(simulate, saved):
    Path("nodes.csv").write_bytes(saved(NODES))
    Path("pods.csv").write_bytes(saved(PODS))
    assert simulate(*FILES, "--placements", "out.csv")[0] == 0
    assert Path("out.csv").read_bytes().decode() == PLACEMENTS


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("pods.csv", PODS + "\nf,lots,1,1,1000\n", "line 8, cpu_milli: expected a number"),
        ("pods.csv", PODS + "f,-1,1,1,1000\n", "line 7, cpu_milli: must not be negative"),
        ("pods.csv", PODS + "f,1,1,0.5,1000\n", "line 7, num_gpu: expected a whole number"),
        ("pods.csv", PODS + "f,1,1,2,500\n", "line 7, gpu_milli: must be 1000 where num_gpu is 2"),
        ("pods.csv", PODS + "f,1,1,0,500\n", "line 7, gpu_milli: must be 0 where num_gpu is 0"),
        ("pods.csv", PODS + "f,1,1,1,1500\n", "line 7, gpu_milli: 1,500 is past the limit"),
        ("pods.csv", PODS + "f,1,1\n", "line 7, num_gpu: is empty"),
        ("pods.csv", PODS + "f,1,000,1,1,500,,BE\n", "line 7: has 8 cells, but the header has 7"),
        ("pods.csv", PODS + '"f,1,1,1,1\ng,1,1,1,1\n', "line 7: is not CSV"),
        ("pods.csv", PODS.replace(",", ";").replace("1500", "1.500"), "line 3, cpu_milli: 1.500 may mean 1.5 or 1500"),
        ("pods.csv", PODS.replace("num_gpu", "num_gpus"), "has no column 'num_gpu'"),
        ("pods.csv", PODS.replace("qos", "Name"), "line 1: the column 'name' appears twice"),
        ("pods.csv", PODS.splitlines()[0], "has no rows"),
        ("pods.csv", "", "is empty"),
        ("pods.csv", JOBS, "is a list of timed jobs; give it as --jobs"),
        ("nodes.csv", NODES + "n1,1,1,1,T4\n", "line 4, sn: there is already a node named 'n1'"),
        ("nodes.csv", NODES + "Total,48000,131072,4,\n", "line 4: looks like a row of totals"),
        ("nodes.csv", NODES + "n[3-4],1,1,1,T4\n", "line 4, sn: 'n[3-4]' would be read as a host list"),
        ("nodes.csv", NODES.replace(",2,", ",0,"), "has no node with a healthy GPU"),
    ],
)
def test_a_bad_file_is_named_with_its_line(simulate, file, text, complaint):
    Path(file).write_bytes(text.encode())
    status, _, said = simulate(*FILES)
    assert status == 2
    assert said.startswith(f"muster: {file}: {complaint}")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--policy", "bestfit"], "did you mean 'best-fit'?"),
        (["--load", "130"], "1.3 asks for 130%"),
        (["--load", "nan"], "--load: expected a number"),
        (["--load", "1", "--seeds", "0"], "--seeds: must be at least 1"),
        (["--seeds", "2"], "needs --load"),
        (["--segment", "2"], "goes only with --jobs"),
        (["--policy", "all", "--placements", "out.csv"], "one policy at a time"),
        (["--placements", "./pods.csv"], "would overwrite the file of --pods"),
        (["--placements", "absent/out.csv"], "does not exist"),
        (["--plot", "curves.doc"], "must end in one of"),
    ],
)
def test_a_bad_flag_is_refused_before_the_replay(simulate, flags, complaint):
    status, _, said = simulate(*FILES, *flags)
    assert status == 2
    assert complaint in said and "replaying" not in said
