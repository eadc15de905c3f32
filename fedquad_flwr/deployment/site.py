"""A real site: how it answers each query. docs/privacy.md lists all that it sends."""

import copy
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.client.device import cuda_fault
from fedquad_flwr.client.memory import clients_that_fit
from fedquad_flwr.client.own_head import choose_head
from fedquad_flwr.client.worker import WORK, Worker
from fedquad_flwr.data.dataset import Images
from fedquad_flwr.data.splits.calibration_images import TENTH, share_is_open, size_of
from fedquad_flwr.data.splits.validation_images import validation_images
from fedquad_flwr.deployment.acceptance import check_task
from fedquad_flwr.deployment.host import SiteHost
from fedquad_flwr.deployment.node_config import Refusal, SiteSettings, digest
from fedquad_flwr.deployment.noising import check_demand
from fedquad_flwr.deployment.site_log import SiteLog
from fedquad_flwr.deployment.site_weights import check_weights
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation import calibration, metrics
from fedquad_flwr.evaluation.classifiers import classifier, top_class
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.hardware import cores
from fedquad_flwr.methods.term import PERSONAL
from fedquad_flwr.models.network import Network
from fedquad_flwr.privacy.cover import Cover, cover_cap
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.queries.messages import BadReply, Reply, Task
from fedquad_flwr.queries.respond import Answer, Release, respond
from fedquad_flwr.runs.model_file import model_bytes
from fedquad_flwr.tensors import Tensors, nest, under

log = logging.getLogger(__name__)

PERSONAL_MODEL = "personal.safetensors"
# A test site would add zeros to any other sum, and so lay bare what the other sites have added.
AT_A_TEST_SITE = ("hello", "score", "store", "deal", "confirm", "reveal")
OF_LABELLED = ("moments", "cover", "read_out", "centres")  # sums over labelled images alone


class Site:
    """Serves one task at a time. What must outlast its process is on the disk."""

    def __init__(self, settings: SiteSettings) -> None:
        self.settings, self.host = settings, SiteHost(settings)
        self.worker, self.log = Worker(cores(), self.host), SiteLog(settings.home)
        self._handlers = dict.fromkeys(WORK, self.worker.serve) | {
            "hello": self._greet,
            "moments": self._moments,
            "cover": self._cover,
            **dict.fromkeys(("train", "alone", "whiten", "read_out", "private"), self._in_batches),
            "calibrate": self._calibrate,
            "score": self._score,
            "describe": self._describe,
            "personal": self._personal,
            "own_head": self._own_head,
            "store": self._store,
            "deal": self.host.masking.deal,
            "confirm": self.host.masking.confirm,
            "reveal": self.host.masking.reveal,
        }

    def handle(self, task: Task) -> Reply:
        return self.log.around(self._answer, task)

    def _answer(self, task: Task) -> Reply:
        if not self.settings.trusts_server:
            check_task(task, self.settings)
        check_demand(task, self.settings, self.host.is_tested(task))
        check_weights(task, self.settings.weights)
        is_for_training = task.kind not in AT_A_TEST_SITE or "validation" in task.details
        if is_for_training and self.host.is_tested(task):
            raise Refusal("it is in data.test_sites, so it is only tested on")
        if task.kind in OF_LABELLED and not len(
            self.host.images_of(task, self.host.dataset(task), 0)
        ):
            raise Refusal(
                "it has no labels, so its zeros would hide no other site's part of this sum"
            )
        threads = self.settings.threads or task.cfg.runtime.threads
        runtime = replace(task.cfg.runtime, threads=threads, memory=self.settings.memory)
        data = replace(task.cfg.data, name="custom")  # a site's images are never published ones
        model = replace(task.cfg.model, weights=self.settings.weights)  # never the server's path
        cfg = replace(task.cfg, runtime=runtime, data=data, model=model)
        task = replace(task, cfg=cfg, clients=task.clients[:1])
        return respond(task, self.host, self._handlers[task.kind])

    def _greet(self, task: Task, _release: Release) -> Reply:
        if task.cfg.runtime.device == "cuda" and cuda_fault():
            raise Refusal("runtime.device=cuda, but it has no working GPU")
        host, threshold = self.host, self.host.threshold(task)
        host.dataset(task)  # refuses classes that the model lacks
        dataset = host.own_dataset(task)
        _, size, _, channels = dataset.train.pixels.shape
        holder, held_out = threshold.holder(dataset), host.held_out(task, dataset)
        spare = holder.spare(TENTH, task.cfg.seed) if share_is_open(task.cfg) else ()
        unlabelled = len(host.unlabelled_of(task, dataset, 0))
        said = {
            "name": host.name,
            "machine": digest(socket.gethostname()),
            # A digest of the images would confirm a guess of any one of them.
            "data": "private" if task.cfg.data.private else digest(dataset.folder.name, 16),
            "classes": list(dataset.classes),
            "size": size,
            "channels": channels,
            "range": list(dataset.range or ()),
            "target": dataset.target,
            "train_images": len(host.images_of(task, dataset, 0)) + unlabelled,
            "unlabelled_images": unlabelled,
            "test_images": len(dataset.test),
            "validation_images": size_of(validation_images(task.cfg, dataset, held_out)),
            "reserved_images": size_of(holder.reserved(held_out)),
            "spare_images": len(spare),
            "min_class_count": max(threshold.least, 1),
            "key": host.masking.key.public,
            "single_updates": self.settings.single_updates,
        }
        return Reply(self.worker.hardware(task) | said)

    def _moments(self, task: Task, _release: Release) -> Reply:
        return Reply(tensors={"moments": torch.tensor(self.host.own_dataset(task).moments)})

    def _cover(self, task: Task, release: Release) -> Reply:
        dataset = self.host.dataset(task)
        labels = dataset.train.labels[self.host.images_of(task, dataset, 0)]
        own = Cover.of_site(labels, len(dataset.classes), cover_cap(task.cfg), release.threshold)
        return Reply(tensors={"capped": torch.tensor(own.capped), "rare": torch.tensor(own.rare)})

    def _in_batches(self, task: Task, release: Release) -> Reply:
        """Work on batches of the server's `local.batch_size`, if they fit in memory."""
        given = (task, self.host.dataset(task), 0)
        images = len(self.host.images_of(*given)) + len(self.host.unlabelled_of(*given))
        with self.worker.replicas(task).borrow() as replica:
            try:
                clients_that_fit(task.cfg, replica.network, images)
            except FedQuadError as error:  # it names no file
                how = f"memory=GB in its {self.settings.source}"
                raise Refusal(str(error).replace("runtime.memory=GB", how)) from error
        reply = self.worker.serve(task, release)
        if task.kind == "train":
            reply.details["lost_state"] = self.host.lost_state
        return reply

    def _calibrate(self, task: Task, release: Release) -> Reply:
        """Sums over its reserved images."""

        def sums(threshold: Threshold) -> Tensors:
            host, dataset = self.host, self.host.dataset(task)
            selection = threshold.holder(dataset).reserved(host.held_out(task, dataset))
            with self._network(task) as network:
                return calibration.confidence_sums(network, task.tensors.get("centres"), selection)

        return Reply(tensors=release(Answer({}, sums)).values)

    def _score(self, task: Task, release: Release) -> Reply:
        """Counts on the test or the validation images. The final model is also stored here."""
        dataset, centres = self.host.dataset(task), task.tensors.get("centres")
        chosen, none = [(dataset.test, np.arange(len(dataset.test)))], np.arange(0)
        if self.host.is_tested(task):  # its test images tell which of its classes are small
            dataset = replace(dataset, train=dataset.test)
        if task.details.get("validation"):
            held_out = self.host.held_out(task, dataset)
            chosen = validation_images(task.cfg, dataset, held_out) or [(dataset.test, none)]
        networks, *parts = zip(*(self._embed(task, *each) for each in chosen), strict=True)
        network, (embeddings, labels) = networks[0], map(torch.cat, parts)
        if final := "final" in task.details:
            network.spec = calibration.with_calibration(network.spec, task.details["calibration"])

        def counts(threshold: Threshold) -> Tensors:
            released = threshold.holder(dataset).releasable(chosen[:1])  # of the test images
            return metrics.count(
                classifier(network, centres), network.spec, embeddings, labels, final=final,
                released=released[0][1] if released else none, min_class_count=threshold.least,
            )  # fmt: skip

        tensors = release(Answer({}, counts)).values
        confusion = tensors["confusion"]
        tensors |= {"right": metrics.right(confusion).sum(), "tested": confusion.sum()}
        if not final:
            return Reply(tensors=tensors)
        return Reply({"stored": self._put(task, model_bytes(network, centres, "fp32"))}, tensors)

    def _describe(self, _task: Task, _release: Release) -> Reply:
        raise Refusal("it sends nothing for a term's `finish`, which is for simulations")

    def _personal(self, task: Task, release: Release) -> Reply:
        """Score and store its personal model, which stays here."""
        made = self._in_batches(task, release)
        if isinstance(outcome := made.details["outcomes"][0], str):
            raise BadReply(outcome)
        own = nest("weights", under(f"state/{task.clients[0]}/{PERSONAL}", made.tensors))
        task, test = replace(task, tensors=task.tensors | own), self.host.dataset(task).test
        network, embeddings, labels = self._embed(task, test, np.arange(len(test)))
        predicted = top_class(classifier(network, None), embeddings, len(network.spec.classes))
        self._put(task, model_bytes(network, None, "fp32"), PERSONAL_MODEL)
        return Reply(tensors={"right": (predicted == labels).sum()})

    def _own_head(self, task: Task, _release: Release) -> Reply:
        """A head that it keeps is stored here, as its personal model."""
        dataset = self.host.dataset(task)
        images = (self.host.held_out(task, dataset), np.arange(len(dataset.test)))
        holder, centres = self.host.threshold(task).holder(dataset), task.tensors.get("centres")
        with self._network(task, task.cfg.runtime.precision) as network:
            head = choose_head(network, centres, holder, *images, task.cfg.eval.calibrate)
            model = head.layers and model_bytes(*head.on(network, centres), "fp32")
        if not self._put(task, model or None, PERSONAL_MODEL):
            raise Refusal("it cannot store its own; the site's log says why")
        return Reply(tensors=head.counts)

    def _store(self, task: Task, _release: Release) -> Reply:
        """The model file of a run that ended while this site was away."""
        if not self._put(task, task.tensors["file"].numpy().tobytes()):
            raise Refusal("it cannot store it; the site's log says why")
        return Reply()

    def _put(self, task: Task, model: bytes | None, file: str | None = None) -> bool:
        try:
            self.host.storage.put_model(task.details["run"], task.details["final"], model, file)
        except OSError as error:
            log.error("The final model cannot be stored: %s", error)
            return False
        if model and file is None:
            self.host.keep_history(task, model)
        return True

    @contextmanager
    def _network(self, task: Task, precision: str = "fp32") -> Iterator[Network]:
        """With the task's weights. `fedquad predict` computes in fp32."""
        cfg = replace(task.cfg, runtime=replace(task.cfg.runtime, precision=precision))
        torch.set_num_threads(cfg.runtime.threads or 1)
        with self.worker.replicas(replace(task, cfg=cfg)).borrow() as replica:
            replica.load(under("weights", task.tensors))
            yield replica.network

    def _embed(
        self, task: Task, images: Images, index: np.ndarray
    ) -> tuple[Network, Tensor, Tensor]:
        """A copy of the network, and the images' embeddings and labels, all on the CPU."""
        with self._network(task) as network:
            embeddings = embed(network, images.pixels, index).cpu()
            return copy.deepcopy(network).cpu(), embeddings, torch.tensor(images.labels[index])
