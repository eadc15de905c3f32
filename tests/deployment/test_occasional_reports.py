"""A report is averaged over the clients that made it."""

import pytest
from occasional_reports import merged
from site_images import simulate

TERM = "+method.terms.occasional.type=occasional_reports.Occasional"
OVERRIDES = f"{TERM} rounds=4 participation=0.67 local.epochs=1 eval.untrained=false"
VALUES = {"always": 1, "again": 1, "first": 2, "rows again": 3, "rare": 4}


@pytest.mark.parametrize("where", ["in one message", "in a message each", "at real sites"])
def test_those_who_report_nothing_are_no_part_of_the_mean(near, root, tmp_path, no_page, where):
    merged.clear()
    if where == "at real sites":
        near.connect_all(root).run(OVERRIDES)
    else:
        nodes = 1 if where == "in one message" else 3
        simulate(root, near.output, f"{OVERRIDES} runtime.nodes={nodes}")
    assert not any(line["missing"] for line in near.lines())
    assert any({"first", "again"} <= reported.keys() for reported in merged)
    for name, value in VALUES.items():
        means = [each[name][~each[name].isnan()] for each in merged if name in each]
        assert means and all(each.tolist() == pytest.approx([value] * len(each)) for each in means)
