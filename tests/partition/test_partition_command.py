import shlex

import numpy as np

from fedquad_flwr.cli import main
from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.report.split_page import split_table


def test_the_printed_command_trains_on_the_saved_split(tmp_path, monkeypatch, capsys):
    folder = tmp_path / "it's 分割, ${seed}"
    folder.mkdir()
    monkeypatch.chdir(folder)
    settings = ["clients=7", "partition=classes", "eval.validation=0.1", f"data.cache={tmp_path}"]
    assert main(["partition", *settings]) == 0
    printed = capsys.readouterr().out
    assert "0.0% of the clients (0) can form quadruplets" in printed

    cfg = compose([*shlex.split(printed.splitlines()[-1])[2:], "seed=9"])
    dataset = load_dataset(cfg.data)
    made = split_clients(compose(settings), dataset)
    assert np.array_equal(split_clients(cfg, dataset).owners, made.owners)


def test_a_saved_split_is_never_overwritten(tmp_path, capsys):
    (tmp_path / "split.npz").write_text("mine")
    assert main(["partition", f"output={tmp_path}"]) == 1
    assert "already holds a split" in capsys.readouterr().err
    assert (tmp_path / "split.npz").read_text() == "mine"


def test_a_quadruplet_takes_three_classes_and_a_pair():
    counts = np.array([[2, 1, 1], [1, 1, 1], [9, 9, 0], [0, 0, 0]])
    assert split_table(counts).note == "25.0% of the clients (1) can form quadruplets; 1 are empty."
