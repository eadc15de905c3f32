"""The bytes that a run reports are those in Flower's messages."""

import pytest


@pytest.mark.parametrize("method", ["fedquad", "fedquad_no_ce"])
def test_the_reported_bytes_are_those_on_the_wire(near, root, no_page, monkeypatch, method):
    serve, sizes = near._serve, []

    def weigh(node, message):
        answer = serve(node, message)
        down, up = (sum(r.count_bytes() for r in m.content.values()) for m in (message, answer))
        down -= message.content["config"].count_bytes()  # the settings, which no run counts
        sizes.append({"kind": near.traffic[-1][1].kind, "down": down, "up": up})
        return answer

    monkeypatch.setattr(near, "_serve", weigh)
    near.connect(root / "east"), near.connect(root / "west")
    near.run(f"method={method} rounds=1 local.epochs=1 local.batch_size=8 runtime.threads=1")
    summary = near.resume("rounds=2")
    for way in ("down", "up"):
        assert 0 < sum(each[way] for each in sizes) - summary["bytes"][way] < 2500 * len(sizes)
    replies = [each["up"] for each in sizes if each["kind"] == "train"]
    assert replies == pytest.approx([2 * len(near.model())] * 4, rel=0.01)
