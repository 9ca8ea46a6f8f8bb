import pytest

import gpumuster as gm


def refusal(**fields):
    with pytest.raises(gm.InputError) as error:
        gm.Gang(**fields)
    return str(error.value)


@pytest.mark.parametrize(
    ("role", "message"),
    [
        ({"ranks": None}, "ranks: is required"),
        ({"ranks": 0}, "ranks: must be at least 1, not 0"),
        ({"ranks": 2.5}, "ranks: expected a whole number"),
        ({"ranks": True}, "ranks: expected a number, found True"),
        ({"ranks": 10**7}, "ranks: 10,000,000 is past the limit of 1,000,000"),
        ({"gpus": 1}, "gpus: unknown field; did you mean 'gpu'?"),
        ({"zzz": 1}, "zzz: unknown field; the fields are ranks, gpu"),
        ({"gpu": 1.5}, "gpu: 1.5 is neither a share of one GPU"),
        ({"gpu": -1}, "gpu: must not be negative"),
        ({"gpu": 1 / 3}, "gpu: 0.3333333333333333 is not a multiple of 0.0001, Ray's smallest step; write 0.3333"),
        ({"gpu": 1e-9}, "gpu: 1e-09 is not a multiple"),
        ({"gpu": float("nan")}, "gpu: is not a finite number"),
        ({"gpu": 1, "gpu_memory": "1GiB"}, "gpu_memory: stands instead of 'gpu'"),
        ({"gpu_memory": 0}, "gpu_memory: must be above zero"),
        ({"memory": "32G"}, "memory: '32G' may be binary or decimal; write 32GiB or 32GB"),
        ({"memory": "lots"}, "memory: expected a size"),
        ({"memory": "-1GiB"}, "memory: must be at least 0"),
        ({"resources": {"GPU": 1}}, "resources.GPU: is not a custom resource"),
        ({"gpu_model": []}, "gpu_model: is an empty list"),
        ({"gpu_model": "--"}, "gpu_model: '--' has no letter or digit"),
        ({"nodes": []}, "nodes: is an empty list"),
        ({"nodes": ["n[3-1]"]}, "nodes[0]: the range 3-1 in 'n[3-1]' runs backwards"),
        ({"labels": ["a"]}, "labels: expected a mapping"),
        ({"ranks_per_node": 5}, "ranks_per_node: 5 does not divide ranks (12)"),
        ({"together": {"node": 5}}, "together.node: 5 does not divide ranks (12)"),
        ({"together": {"node": "every"}}, "together.node: expected a number of ranks or 'all'"),
        (
            {"together": {"node": 4, "rack": 6}},
            "together.node: runs of 4 ranks do not divide the runs of 6 in together.rack",
        ),
        ({"together": {"node": 3}, "consecutive": 2}, "consecutive: runs of 2 ranks do not divide"),
        ({"prefer": {"node": 5}}, "prefer.node: 5 does not divide"),
        ({"segment": 2}, "segment: counts nodes, so it needs 'ranks_per_node'"),
        ({"segment": 2, "ranks_per_node": 4}, "segment: 2 nodes of 4 ranks in one nvlink_domain (8) does not divide"),
        ({"spread": {"numa": 1}}, "spread.numa: lies inside a node"),
        ({"gpu": 2, "consecutive": 2}, "consecutive: is for 'gpu' above 0 and up to 1"),
        ({"gpu": 0, "together": {"numa": 1}}, "together.numa: is a group of GPUs"),
        ({"bind": "cores"}, "bind: expected 'numa'"),
        ({"bind": "numa", "gpu": 0}, "bind: follows a rank's GPU"),
        ({"stack": "maybe"}, "stack: expected true or false"),
        ({"visible": "all"}, "visible: expected 'role' or 'own'"),
        ({"command": []}, "command: is empty"),
        ({"command": ["a\0"]}, "command[0]: holds a NUL"),
        ({"env": {"A=B": "c"}}, "env.A=B: a variable's name cannot hold '='"),
        ({"env": {"A": None}}, "env.A: expected text, found nothing"),
        ({"colocate": "a"}, "colocate: names its own role"),
    ],
)
def test_a_bad_role_is_refused_with_its_field_and_cause(role, message):
    assert refusal(roles={"a": {"ranks": 12, **role}}).startswith(f"roles.a.{message}")


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"b": {"gpu": 0.3, "colocate": "trian"}}, "roles.b.colocate: there is no role 'trian'; did you mean 'train'?"),
        ({"b": {"gpu": 0.5, "colocate": "train"}}, "(train 0.6 + b 0.5) come to 1.1, above 1"),
        ({"b": {"colocate": "train"}}, "ask for a share of a GPU, but 'b' has 'gpu: 1'"),
        ({"b": {"gpu": 0.1, "colocate": "train"}, "c": {"gpu": 0.1, "colocate": "b"}}, "'b' has 'colocate' itself"),
        ({"Train": {}}, "both would set MUSTER_TRAIN_ADDR"),
        ({"a\x1b[31m": {}}, "holds a control character"),
    ],
)
def test_roles_that_do_not_go_together_are_refused(others, message):
    roles = {"train": {"ranks": 1, "gpu": 0.6}, **{name: {"ranks": 1, **role} for name, role in others.items()}}
    assert message in refusal(roles=roles)


def test_a_gangs_own_fields_are_checked():
    assert refusal(roles={}).startswith("roles: a gang has from 1 to 64 roles")
    assert refusal(roles={"a": gm.Role(ranks=1)}, together={"node": 2}).startswith("together.node: expected 'all'")


@pytest.mark.parametrize(
    ("written", "size"),
    [
        ("32GiB", 32 * 2**30),
        ("32Gi", 32 * 2**30),
        ("32 gb", 32 * 10**9),
        ("1.5TiB", 3 * 2**39),
        (512, 512),
        ("1e3", 1000),
    ],
)
def test_sizes(written, size):
    assert gm.Role(ranks=1, memory=written).memory == size


def test_a_share_that_arithmetic_has_blurred_is_taken_as_meant():
    assert gm.Role(ranks=1, gpu=0.1 + 0.2).gpu == 0.3
