import re
from pathlib import Path

from fedquad_flwr.hardware import cores

METHODS = "fedavg,supcon,triplet,quadruplet,moon,fedquad,fedprox,scaffold,fedrcl,fedproc"
EXTENDING = (Path(__file__).parents[2] / "docs/extending.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", EXTENDING, re.DOTALL)


def test_all_ten_methods_learn_and_are_reported(tmp_path, command, read_run):
    sweep = ("fedquad", "train", "-m", f"method={METHODS}", "rounds=4", "output=all")
    code, log = command(*sweep, cwd=tmp_path)
    assert code == 0, log
    for method in METHODS.split(","):
        summary = read_run(tmp_path / f"all/method={method}").summary
        if method in ("supcon", "triplet", "quadruplet"):
            assert summary["accuracy"]["head"] is None
        else:
            assert summary["accuracy"]["head"] > 85, method
        assert summary["separation"] > 1.25 * summary["untrained"]["separation"], method
    code, log = command(*sweep, cwd=tmp_path)
    assert code == 0 and "10 of them finished before" in log and "round" not in log
    code, log = command("fedquad", "report", "all", cwd=tmp_path)
    assert code == 0 and all(method in log for method in METHODS.split(","))


def test_runs_side_by_side_see_nothing_of_each_other_or_of_a_failure(
    tmp_path, command, read_run, drive, quick
):
    settings = [*quick, "participation=0.01", "rounds=12", "method=scaffold", "output=sweep"]
    code, log = command(
        "fedquad", "train", "-m", *settings, "seed=0,1", "local.lr=0.001,1e30", cwd=tmp_path
    )
    assert code == 1 and "2 finished, 2 failed" in log
    assert read_run(tmp_path / "sweep/seed=0,local.lr=1e_30").summary["status"] == "failed"
    for seed in (0, 1):
        alone = drive(*settings[:-1], f"seed={seed}")
        assert read_run(tmp_path / f"sweep/seed={seed},local.lr=0.001").model == alone.model
    order = re.findall(r"^\[(\d)/4", log, re.MULTILINE)
    assert order != sorted(order) or cores() < 2


def test_the_documented_loss_from_outside_the_package(tmp_path, command, read_run):
    (tmp_path / "my_losses.py").write_text(blocks("python")[0])
    (tmp_path / "my_conf/method").mkdir(parents=True)
    (tmp_path / "my_conf/method/centre.yaml").write_text(blocks("yaml")[0])
    code, log = command("bash", "-c", blocks("bash")[0], cwd=tmp_path)
    assert code == 0, log
    without, pulled = (read_run(tmp_path / f"centre/method.pull={x}").summary for x in (0, 0.5))
    assert pulled["embedding"]["intra"] < 0.7 * without["embedding"]["intra"]


def test_the_documented_loops():
    names = {}
    exec("\n".join(blocks("python")[1:]), names)
    assert names["metric"] < 0.05 and len(names["line"]["clients"]) == 10
