"""A pydicom plug-in for lossless and 12-bit JPEG, which are common in radiology.

pydicom's own plug-in for both is under the GPL, and imagecodecs is here already.
"""

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

SYNTAXES = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
DECODER_DEPENDENCIES = dict.fromkeys(SYNTAXES, ("imagecodecs",))  # pydicom looks for this name


def register() -> None:
    for syntax in SYNTAXES:
        get_decoder(syntax).add_plugin("fedquad", (__name__, decode_frame.__name__))


def is_available(syntax: str) -> bool:
    return syntax in SYNTAXES


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    """The samples as they were stored. The header says what their colours mean."""
    space = "RGB" if runner.samples_per_pixel == 3 else None
    samples = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space)
    runner.set_option("planar_configuration", 0)
    return samples.astype(f"<u{runner.bits_allocated // 8}").tobytes()
