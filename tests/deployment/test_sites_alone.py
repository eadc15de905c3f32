"""Federated beside alone, at real sites."""

import pytest
from scipy.stats import binomtest
from site_images import simulate

pytestmark = pytest.mark.usefixtures("no_page")

QUICK = "rounds=2 local.epochs=1 local.batch_size=8 runtime.precision=fp32 eval.local_only=true "


@pytest.mark.parametrize("method", ["fedquad", "fedquad_plus"])
@pytest.mark.usefixtures("no_noise")
def test_only_counts_leave_and_they_are_the_simulations(near, root, tmp_path, caplog, method):
    caplog.set_level("INFO")
    summary = near.connect_all(root).run(f"{QUICK} method={method}")
    expected = simulate(root, tmp_path / "simulated", f"{QUICK} method={method}")
    for name, row in summary["sites"].items():
        alone = row["local_only"]
        assert alone == expected["sites"][name]["local_only"] | {"all": None}
        assert alone["gain"] == pytest.approx(row["accuracy"] - alone["own"])
        right = round(alone["own"] * row["test_images"] / 100)
        wilson = binomtest(right, row["test_images"]).proportion_ci(method="wilson")
        assert alone["own_interval"] == pytest.approx([100 * each for each in wilson])
        gain = "gain of {:+.1f} points (95% CI {:+.1f} to {:+.1f})"
        [line, _] = [each for each in caplog.messages if each.startswith(f"site {name!r}: on its")]
        assert gain.format(alone["gain"], *alone["gain_interval"]) in line
    kinds = [task.kind for _, task, _ in near.traffic]
    after = near.traffic[kinds.index("alone") :]
    assert [task.kind for _, task, _ in after] == ["alone"] * 3
    for _, _, reply in after:
        assert all(
            each.ndim == 0 and not each.is_floating_point() for each in reply.tensors.values()
        )
