from pathlib import Path

import pytest
import yaml

import gpumuster as gm
from tests.planning import oracle

SCENARIOS = sorted((Path(__file__).parent / "scenarios").glob("*.yaml"))


def test_the_scenarios_are_there():
    assert len(SCENARIOS) >= 48


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario(path, tmp_path):
    scenario = yaml.safe_load(path.read_text())
    for part in ("job", "cluster"):
        (tmp_path / part).write_text(yaml.safe_dump(scenario[part], sort_keys=False))
    cluster = gm.load_cluster(tmp_path / "cluster")
    plan, expected = gm.plan(gm.load_gang(tmp_path / "job"), cluster), scenario["expect"]

    assert plan.verdict == expected["verdict"]
    assert bool(plan.ranks) == (plan.verdict == "fits") != bool(plan.causes)
    if "cause" in expected:
        assert plan.causes[0].code == expected["cause"]
    for role, nodes in expected.get("nodes", {}).items():
        assert [rank.node for rank in plan.ranks if rank.role == role] == nodes
    facts = {node.name: vars(node) for node in cluster.nodes}
    for level, count in expected.get("units", {}).items():
        assert len({oracle.unit_of(level, facts[rank.node], gpu) for rank in plan.ranks for gpu in rank.gpus}) == count
