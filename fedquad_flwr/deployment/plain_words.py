"""Each query, and each field that a site may send, in words for a privacy officer."""

from typing import NamedTuple


class Words(NamedTuple):
    occasion: str
    fields: dict[str, str]  # by the name in the declaration


# Fields that mean the same in every query that has them.
COMMON = {
    "outcomes": "the number of its training images",
    "seconds": "the time taken",
    "senders/*": "whether it has such a value to add to the sum",
}

WORDS = {
    "hello": Words("On joining a run", {
        "name": "the site's name",
        "machine": "a short hash of the machine's name; a right guess can be confirmed",
        "data": "a short hash of all its images and labels; a right guess can be confirmed",
        "classes": "the names of all its classes, however few images they have",
        "train_images": "how many images it trains on",
        "unlabelled_images": "how many of those have no label",
        "test_images": "how many it tests on",
        "validation_images": "how many it validates on",
        "reserved_images": "how many it can check the model's confidence on",
        "spare_images": "how many a held-out tenth would be",
        "size": "the images' size",
        "channels": "their number of colours",
        "range": "for images of more than 8 bits, the darkest and the brightest value",
        "target": "whether an image has one label or several",
        "device": "whether it has a graphics card",
        "precision": "the kind of arithmetic that it uses",
        "cores": "its number of processor cores",
        "code": "a hash of the FedQuad that it has installed",
        "min_class_count": "its threshold for small classes",
        "key": "its public key",
        "single_updates": "whether it would send its update without masks",
    }),
    "moments": Words("To agree on brightness and contrast", {
        "moments": "the count, sum and sum of squares of all its pixels",
    }),
    "cover": Words("To find the classes that are too rare to learn", {
        "capped": "its images of each class, counted only up to the threshold",
        "rare": "the same, for the classes that are rare here",
    }),
    "whiten": Words("To prepare the model's first layer", {
        "patch": "the mean of all squares of 3 by 3 pixels",
        "products": "how the pixels of such squares vary together",
        "share": "the share of its images that are in those means",
    }),
    "train": Words("In each round of training", {
        "weights/parameters": "the model after training here: its update",
        "encoded/*": "its update, compressed",
        "weights/buffers": "means and variances inside the model",
        "weights/counters": "counts of training steps",
        "reported/loss": "the mean training error",
        "reported/quadruplet_share": "how often an image could be compared with three others",
        "reported/*": "a mean that the training method asks for",
        "class_sums/*": "the model's description of each class's mean image",
        "class_counts/*": "each class's share of its images",
        "state/*/ticket": "a random number that stands for what it keeps between rounds",
        "lost_state": "whether it has lost what it kept",
    }),
    "read_out": Words("To solve the model's last layer", {
        "class_sums": "the model's description of each class's mean image",
        "class_counts": "each class's share of its images",
        "products": "how the model's descriptions of its images vary together",
        "noise": "a sample of the noise that it adds to those, if its images are few",
    }),
    "local_layers": Words("To average the layers that each site has trained for itself", {
        "local/parameters": "those layers",
        "local/buffers": "means and variances inside them",
        "local/counters": "their counts of training steps",
    }),
    "describe": Words("To finish the model in a way that only a simulation allows", {}),
    "centres": Words("To find each class's centre", {
        "class_sums/centres": "the model's description of each class's mean image",
        "class_counts/centres": "each class's share of its images",
    }),
    "calibrate": Words("To adjust the model's confidence", {
        "images": "the number of images used",
        "right": "how many the model gets right",
        "confidences": "its summed confidence, for each way to adjust it",
        "errors": "the summed error of each way",
        "top_logits": "counts of images by how familiar they look to the model",
    }),
    "score": Words("To test the model", {
        "tested": "the number of images tested here",
        "right": "how many the model gets right",
        "confusion": "counts of images by their true and their predicted class",
        "images": "the number of images in the check of its confidence",
        "gaps": "how far its confidence is from its accuracy",
        "histograms": "counts of images by their class and their score",
        "stored": "whether the final model is on the site's disk",
    }),
    "personal": Words("To test the site's personal model", {
        "right": "how many test images it gets right",
    }),
    "own_head": Words("To choose between the shared last layer and its own, which it keeps", {
        "validation_images": "the number of images that the choice rests on",
        "own": "how many its own layer gets right",
        "federated": "how many the shared layer gets right",
        "right": "if it chooses its own, how many test images that gets right",
    }),
    "alone": Words("To compare with a model that the site trains alone, and keeps", {
        "images": "the number of its test images",
        "alone": "how many its own model gets right",
        "federated": "how many the shared model gets right",
        "both": "how many both get right",
    }),
    "private": Words("Under differential privacy, in place of all other sums, and with noise", {
        "count": "the number of its groups, such as patients",
        "patches": "how the pixels of squares of 3 by 3 vary together",
        "mean": "the model's description of its mean image",
        "products": "how the model's descriptions of its images vary together",
        "head_gradient": "how the model's last layer should change",
        "gradient": "how the model should change",
        "lengths": "how large its update is",
        "update": "its update, and the means that the training method asks for",
        "local_layers": "the layers that it has trained for itself",
        "centres": "the model's description of each class's mean image",
        "confidence": "how far the model's confidence is from its accuracy",
        "state/*/ticket": "a random number that stands for what it keeps between rounds",
    }),
    "store": Words("On receiving the final model", {}),
    "deal": Words("To agree on masks", {}),
    "confirm": Words("To confirm which sites are in a sum", {}),
    "reveal": Words("To help open a sum", {}),
}  # fmt: skip

# The fields of queries/masking.py, which a statement puts in one row.
PROTOCOL = "keys, signatures and other bookkeeping for the masks"


def field_in_words(kind: str, name: str) -> str | None:
    return (COMMON | WORDS[kind].fields).get(name)
