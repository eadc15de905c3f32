"""A real site's end of secure aggregation: nothing that is summed leaves it without masks."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from pydantic import TypeAdapter

from fedquad_flwr.client.encoding import Decoder
from fedquad_flwr.client.transforms import build_transforms
from fedquad_flwr.deployment.node_config import Refusal, SiteSettings
from fedquad_flwr.deployment.noising import Noising
from fedquad_flwr.deployment.question import basis_of, question_of
from fedquad_flwr.privacy.cover import Cover, can_lose, cover_cap
from fedquad_flwr.privacy.keys import KEY_FILE, SiteKey
from fedquad_flwr.privacy.ledger import LEDGER_FILE, Ledger
from fedquad_flwr.privacy.masks import Receipt, Terms
from fedquad_flwr.privacy.participant import Participant
from fedquad_flwr.privacy.pins import Refused, Roster, majority, pin
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.privacy.transcript import Transcript
from fedquad_flwr.queries.catalogue import COVER, QUERIES, TRAINING
from fedquad_flwr.queries.masking import summed_part
from fedquad_flwr.queries.messages import Reply, Task
from fedquad_flwr.queries.private import PRIVATE
from fedquad_flwr.queries.respond import Release
from fedquad_flwr.queries.validation import check_reports, validate
from fedquad_flwr.queries.vectors import from_vector, to_vector
from fedquad_flwr.tensors import Tensors, nest, under

log = logging.getLogger(__name__)

_ROSTER, _RECEIPTS = TypeAdapter(Roster), TypeAdapter(dict[str, Receipt])


class Masking:
    def __init__(self, settings: SiteSettings) -> None:
        self.settings, self.key = settings, SiteKey.at(settings.home / KEY_FILE)
        self.ledger, self.noising = Ledger(settings.home / LEDGER_FILE), Noising(settings)

    def deal(self, task: Task, _release: Release) -> Reply:
        return Reply({"offer": self._participant(task).deal().model_dump_json()})

    def confirm(self, task: Task, _release: Release) -> Reply:
        receipts = _RECEIPTS.validate_json(task.details["receipts"])
        return Reply({"signature": self._participant(task).confirm(receipts)})

    def reveal(self, task: Task, _release: Release) -> Reply:
        receipts = _RECEIPTS.validate_json(task.details["receipts"])
        signatures, sealed = (json.loads(task.details[name]) for name in ("signatures", "sealed"))
        shares = self._participant(task).reveal(receipts, signatures, sealed)
        return Reply({"shares": json.dumps(shares)})

    def protect(
        self, task: Task, threshold: Threshold, answer: Callable[[Threshold], Reply]
    ) -> Reply:
        """The reply that `answer` gives, with all that is to be summed under masks."""
        if not summed_part(QUERIES[task.kind]).asked_for(task, at_site=True):
            return answer(threshold)
        if "sum" not in task.details:
            if task.kind != TRAINING.kind or not self.settings.single_updates:
                raise Refusal(
                    f"it sends its update only into a sum, unless its {self.settings.source} has "
                    "single-updates = true"
                )
            return answer(threshold)
        site, terms = self._participant(task), Terms.model_validate_json(task.details["sum"])
        question, fewest = question_of(task), max(majority(site.roster), self.settings.fewest_sites)
        site.check(terms, fewest)
        said, tensors = {}, Tensors()
        if opened_for := self.ledger.opened_for(site.run, question.query):
            said["opened_for"] = json.dumps(opened_for)
        if opened_for in ([], sorted(terms.offers)):
            threshold = threshold._replace(hidden=self._hidden(task, site, terms))
            if (spare := can_lose(threshold, cover_cap(task.cfg))) is not None:
                fewest = max(fewest, len(terms.offers) - spare)
            if noised := QUERIES[task.kind].noised:  # each share counts on all the others
                fewest, pooled = (
                    len(terms.offers),
                    sum(terms.images.get(s, 0) for s in terms.offers),
                )
                threshold = threshold._replace(sites=fewest, pooled=pooled)
            if task.kind == PRIVATE.kind:  # here too, so the sum opens only if all deliver
                fewest, exact = len(terms.offers), partial(answer, threshold)
                reply = self.noising.answer(task, question.query, list(terms.offers), exact)
            else:
                reply = answer(threshold._replace(secret=self.key.secret("noise")))
            images = reply.details.get("outcomes", [0])[0]
            if isinstance(images, str):
                return Reply(error=images)
            if noised and images < terms.images.get(site.name, 0):
                raise Refused("it has fewer images than the sum counts on")
            summed, tensors = _divided(task, reply)
            if lacks := {k: t.shape for k, t in summed.items() if terms.fields.get(k) != t.shape}:
                said["lacks"], tensors = json.dumps(lacks), {}
            else:
                said |= reply.details
                vector = to_vector(summed, images, task.details["planned"], terms.fields)
                said["receipt"] = site.mask(vector, terms, question, fewest).model_dump_json()
                said["content"], tensors["masked"] = question.content, torch.from_numpy(vector)
        return Reply(said | {"offer": site.deal().model_dump_json()}, tensors)

    def _participant(self, task: Task) -> Participant:
        settings, roster = self.settings, _ROSTER.validate_json(task.details["roster"])
        pin(settings.home, roster, self.key.public, settings.fingerprint, settings.trusts_server)
        return Participant(self.key, self.ledger, roster, task.details["run"])

    def _hidden(self, task: Task, site: Participant, terms: Terms) -> np.ndarray | None:
        """The cover that this sum gives each class. The site adds up the counts itself."""
        if "cover" not in task.details:
            return None
        proof = Transcript.model_validate_json(task.details["cover"])
        try:
            total = proof.total(site.roster, basis_of(task, COVER.kind))
        except Refused as error:
            log.warning("Rare classes are left out, since their cover is not shown: %s", error)
            return None
        counts = {name: t.numpy() for name, t in from_vector(total, proof.terms.fields).items()}
        cover = Cover(counts["capped"], counts["rare"], cover_cap(task.cfg))
        return cover.hidden(absent=len(proof.receipts.keys() - terms.offers.keys()))


def _divided(task: Task, reply: Reply) -> tuple[Tensors, Tensors]:
    """The tensors that are summed, and the others. The server can't check the first, so we do."""
    query, tensors = QUERIES[task.kind], reply.tensors
    if task.details.get("encoded"):  # encoded updates don't add up, so it is decoded here
        decode = Decoder(build_transforms(task.cfg), task.tensors["weights/parameters"])
        tensors = {key: each for key, each in tensors.items() if not key.startswith("update/")}
        tensors |= nest("update", decode(under("update", reply.tensors)))
        task = replace(task, details=task.details | {"encoded": False})
    sent = reply.details | tensors
    counted = sent["outcomes"][0] if "outcomes" in sent else sent.get("tested")
    validate(query, task, True, sent, None if counted is None else int(counted))
    if query is TRAINING:
        check_reports(under("update", tensors), task.details.get("reports"))
    fields = summed_part(query).fields
    summed = {k: t for k, t in tensors.items() if any(field.matches(k) for field in fields)}
    return summed, {key: each for key, each in tensors.items() if key not in summed}
