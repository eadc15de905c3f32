import numpy as np
from scipy.stats import binomtest


def test_a_sites_line_in_the_log_has_both_scores_and_the_floor_follows_eval_scores(
    drive, said, tmp_path
):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 4, 4), np.uint8)
    np.savez(tmp_path / "own.npz", train_images=pixels, train_labels=np.arange(60) % 3)
    summary = drive(
        *("data=custom", f"data.path={tmp_path / 'own.npz'}", "clients=2", "participation=1"),
        *("rounds=1", "eval.local_only=true", "eval.untrained=true", "eval.scores=[head,knn]"),
    ).summary
    [line] = [each for each in said.messages if each.startswith("client 1:")]
    images, alone = summary["test_images"], summary["sites"]["1"]["local_only"]["all"]
    for name, percent in (("alone", alone), ("federated", summary["accuracy"]["head"])):
        right = round(percent * images / 100)
        low, high = 100 * np.array(binomtest(right, images).proportion_ci(method="wilson"))
        assert f"{name} {percent:.1f}% (95% CI {low:.1f} to {high:.1f})" in line
    for accuracy in (summary["accuracy"], summary["untrained"]["accuracy"]):
        assert accuracy["probe"] is None and accuracy["knn"] is not None
