"""A site's copy of the pretrained weights, which must be the server's."""

import logging

from fedquad_flwr.deployment.node_config import Refusal
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.models.backbones import require_weights
from fedquad_flwr.models.weights import OtherWeights
from fedquad_flwr.queries.messages import Task

log = logging.getLogger(__name__)


def check_weights(task: Task, file: str | None) -> None:
    """Refuse in words that name no path. The first greeting has no model yet, only the digest."""
    backbone = (task.spec or task.cfg.model).backbone
    digest = task.spec.weights if task.spec else task.details.get("weights")
    try:
        require_weights(backbone, digest, file)
    except OtherWeights as error:
        raise Refusal(str(error)) from error
    except FedQuadError as error:
        log.error("%s", error)
        cause = "can't read its weights file" if file else f"can't download {backbone}"
        raise Refusal(f"it {cause}: its operator can name a copy as `weights`") from error
