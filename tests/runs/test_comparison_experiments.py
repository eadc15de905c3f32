"""The two experiments of docs/comparison.md."""

from fedquad_flwr.config.compose import CONF, command_line

# These answer other questions: they use images without labels, or begin from a pretrained model.
ELSEWHERE = {"fedquad_semi", "fedsimclr", "fedmoco", "fedquad_pretrained"}


def test_every_method_is_compared_with_those_of_its_kind():
    shared, personal = (
        {job.cfg.method["name"]: job.cfg for job in command_line([f"experiment={name}"])}
        for name in ("shared_models", "personalised")
    )
    assert not any(cfg.personalised for cfg in shared.values())
    own = {name for name, cfg in personal.items() if cfg.personalised}
    assert {*shared, *own, *ELSEWHERE} == {path.stem for path in CONF.glob("method/*.yaml")}
