from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

import gpumuster as gm
from tests import live

pytestmark = pytest.mark.usefixtures("cluster")


def explained(group):
    with pytest.raises(gm.PlacementError) as refusal:
        gm.wait(group, timeout=0.5)
    assert ray.util.placement_group_table(group)["state"] == "PENDING"
    return refusal.value.plan.verdict, refusal.value.plan.causes[0].code, refusal.value.plan.causes[0].text


def test_a_group_with_room_comes_back_ready():
    group = live.group([{"GPU": 1}])
    assert gm.wait(group) is group
    assert ray.util.placement_group_table(group)["state"] == "CREATED"


def test_the_wait_is_logged_and_ends_when_the_holder_leaves(caplog):
    hog = live.holder("wide", 1, name="hog")
    group = live.group([{"GPU": 1, "CPU": 1}] * 12, name="slime")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gm.wait, group, 90, 0.5)
        live.eventually(lambda: len(caplog.messages) >= 2)
        ray.kill(hog)
        assert waiting.result() is group
    assert "busy. GPUs: 12 needed, 12 registered, 11 free." in caplog.messages[0]
    assert "Held by hog" in caplog.messages[1]
    assert caplog.messages[-1].startswith("Placement group slime is placed after")


@pytest.mark.parametrize(
    ("bundles", "options", "code", "text"),
    [
        ([{"GPU": 1}] * 13, {}, "gpu_count", "1 short"),
        ([{"GPU": 6}], {}, "gpu_fragmented", "6 whole GPUs on one node"),
        ([{"GPU": 1, "sssd": 1}], {}, "resource", "did you mean 'ssd'?"),
        ([{"GPU": 1}] * 5, {"strategy": "STRICT_PACK"}, "topology", "inside one node"),
        ([{"GPU": 1}] * 6, {"strategy": "STRICT_SPREAD"}, "topology", "at most 1 rank in each node"),
        ([{"GPU": 1}, {"CPU": 1}] * 3, {"strategy": "STRICT_SPREAD"}, "topology", "each of 6 bundles"),
        ([{"GPU": 1}], {"selector": {"pool": "in(spot,late)"}}, "label", "pool=spot or late"),
        ([{"GPU": 4}], {"selector": {"muster/name": "!wide"}}, "excluded", "rules out wide"),
    ],
)
def test_a_group_that_can_never_fit_says_why(bundles, options, code, text):
    verdict, first_code, first_text = explained(live.group(bundles, **options))
    assert (verdict, first_code) == ("never", code)
    assert text in first_text


def test_bundles_in_an_order_that_ray_cannot_place_are_stuck():
    verdict, code, text = explained(live.group([{"GPU": share} for share in (0.4, 0.4, 0.6, 0.6)], "mate"))
    assert (verdict, code) == ("stuck", "bundle_order")
    assert "0.4, 0.4, 0.6, 0.6" in text
    assert live.group([{"GPU": share} for share in (0.6, 0.4, 0.4, 0.6)], "mate").wait(30)


def test_a_group_that_ray_packs_by_sums_is_stuck():
    verdict, code, text = explained(live.group([{"GPU": 0.6}] * 3, selector={"pool": "pair"}))
    assert (verdict, code) == ("stuck", "ray_fragmentation")
    assert "would fit on head, mate" in text


def test_strict_pack_that_fits_only_in_sum_is_busy():
    live.holder("mate", 0.7)
    live.holder("mate", 0.4)
    group = live.group([{"GPU": 0.4}] * 2, "mate", strategy="STRICT_PACK")
    with pytest.raises(gm.PlacementError) as refusal:
        gm.wait(group, timeout=0.5)
    assert refusal.value.plan.verdict == "busy"
    assert any(len(cause.holders) == 2 for cause in refusal.value.plan.causes)


def test_a_removed_group_is_not_waited_for():
    group = live.group([{"GPU": 99}])
    ray.util.remove_placement_group(group)
    with pytest.raises(gm.PlacementError, match="has been removed"):
        gm.wait(group)
