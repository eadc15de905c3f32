"""A model as one ONNX file, with its normalisation and its classifier inside."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.calibration import calibrated
from fedquad_flwr.evaluation.enrolled import Nearness, with_enrolled
from fedquad_flwr.files import write_atomically
from fedquad_flwr.inference.model import Model
from fedquad_flwr.objectives.targets import TARGETS
from fedquad_flwr.seeds import generator

OPSET = 18
TOLERANCE = 1e-3  # of the embeddings' length


class _Classifier(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network, self.centres = model.network, model.centres
        spec, self.nearness = model.network.spec, None
        if spec.enrolled and model.centres is not None:
            self.nearness = Nearness(model.centres, spec.trained_classes)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        embedding = self.network(pixels)
        if self.network.head is not None:
            logits = self.network.head(embedding)
        else:  # `centre_logits`, in operations that every ONNX runtime has
            assert self.centres is not None
            squares = (embedding[:, None] - self.centres).square().sum(2)
            logits = -squares.masked_fill(self.centres[:, 0].isnan(), torch.inf)
        if self.nearness:
            logits = with_enrolled(logits, self.nearness(embedding), self.network.spec)
        logits = calibrated(logits, self.network.spec)
        target = TARGETS[self.network.spec.target]
        return target.predict(logits), target.probabilities(logits), embedding


def export_onnx(model: Model, path: Path) -> None:
    """Write a model that is on the CPU, in fp32, once ONNX Runtime is seen to agree with it."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise FedQuadError("export needs the onnx extra: pip install onnx onnxscript onnxruntime")
    model.check_classifier()
    spec = model.network.spec
    shape = (3, spec.size, spec.size, spec.channels)
    pixels = generator(0, "export").integers(256, size=shape, dtype=np.uint8)
    bf16, model.network.bf16 = model.network.bf16, False
    try:
        content = _serialised(model, torch.from_numpy(pixels[:2]))
        with torch.no_grad():
            expected = model.network(torch.from_numpy(pixels)).numpy()
    finally:
        model.network.bf16 = bf16

    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (found,) = session.run(["embedding"], {"pixels": pixels})
    if not np.linalg.norm(found - expected) <= TOLERANCE * np.linalg.norm(expected):
        raise FedQuadError(f"ONNX Runtime computes {spec.backbone} differently: nothing is written")
    write_atomically(path, content)


def _serialised(model: Model, example: Tensor) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about PyTorch's own insides
            program = torch.onnx.export(
                _Classifier(model).eval(),
                (example,),
                input_names=["pixels"],
                output_names=["label", "probabilities", "embedding"],
                dynamic_shapes=({0: "images"},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise FedQuadError(f"PyTorch can't export {model.network.spec.backbone} to ONNX") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props["classes"] = json.dumps(model.classes)
    return program.model_proto.SerializeToString()
