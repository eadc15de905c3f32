"""Takes the place of client_app.py. A file in the site's folder makes its training go wrong."""

import time
from pathlib import Path

from flwr.clientapp import ClientApp

from fedquad_flwr.flower.client import serve

app = ClientApp()
app.query()(serve)
app.evaluate()(serve)


@app.train()
def train(message, context):
    from fedquad_flwr.flower.records import decode_reply, encode_reply

    while Path("hang").exists():
        Path("hanging").touch()
        time.sleep(0.5)
    answer = serve(message, context)
    if Path("nan").exists():
        Path("nan").unlink()
        reply = decode_reply(answer.content)
        reply.tensors["update/weights/parameters"][0] = float("nan")
        answer.content = encode_reply(reply)
    return answer
