import json

import pytest
import yaml

from gpumuster.cli.main import main

NAMES = ["two  words", 'it\'s "x"', "<b>[red]*x*", "$(id) `id` %s {0}", "a: b #c", "../up\\", "узел 节点", "עברית 👩‍💻"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dump", [json.dumps, lambda document: yaml.safe_dump(document, allow_unicode=True)])
def test_a_name_comes_out_as_it_went_in(name, dump, tmp_path, capsys):
    node = {"name": f"n {name}", "gpus": 2, "labels": {name: name}, "topology": {name: name}}
    cluster = {"nodes": [{**node, "used": [{"by": f"h {name}", "gpu": {"0": 1}}]}]}

    def plan(ranks, *flags):
        role = {"ranks": ranks, "nodes": f"n {name}", "labels": {name: name}, "together": {name: "all"}}
        for kind, document in [("job", {"name": f"g {name}", "roles": {f"r {name}": role}}), ("cluster", cluster)]:
            (tmp_path / kind).write_text(dump(document), encoding="utf-8")
        main(["plan", str(tmp_path / "job"), "--cluster", str(tmp_path / "cluster"), *flags])
        return capsys.readouterr().out

    (rank,) = json.loads(plan(1, "--json"))["ranks"]
    assert (rank["role"], rank["node"]) == (f"r {name}", f"n {name}")
    assert json.loads(plan(2, "--json"))["causes"][0]["holders"] == [f"h {name}"]
    shown = plan(1)
    assert all(f"{kind} {name}" in shown for kind in "grn") and f"h {name}" in plan(2)
