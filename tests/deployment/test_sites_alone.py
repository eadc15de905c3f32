"""Federated beside alone, at real sites."""

import pytest
from site_images import simulate

pytestmark = pytest.mark.usefixtures("no_page")

QUICK = "rounds=2 local.epochs=1 local.batch_size=8 runtime.precision=fp32 eval.local_only=true "


@pytest.mark.parametrize("method", ["fedquad", "fedquad_plus"])
def test_only_counts_leave_and_they_are_the_simulations(near, root, tmp_path, method):
    summary = near.connect_all(root).run(f"{QUICK} method={method}")
    expected = simulate(root, tmp_path / "simulated", f"{QUICK} method={method}")
    for name, row in summary["sites"].items():
        alone = row["local_only"]
        assert alone == expected["sites"][name]["local_only"] | {"all": None}
        assert alone["gain"] == pytest.approx(row["accuracy"] - alone["own"])
    kinds = [task.kind for _, task, _ in near.traffic]
    after = near.traffic[kinds.index("alone") :]
    assert [task.kind for _, task, _ in after] == ["alone"] * 3
    for _, _, reply in after:
        assert all(
            each.ndim == 0 and not each.is_floating_point() for each in reply.tensors.values()
        )
