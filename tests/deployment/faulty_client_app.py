"""Takes the place of client_app.py. A file in the site's folder makes its training hang."""

import time
from pathlib import Path

from flwr.clientapp import ClientApp

from fedquad_flwr.flower.client import serve

app = ClientApp()
app.query()(serve)
app.evaluate()(serve)


@app.train()
def train(message, context):
    while Path("hang").exists():
        Path("hanging").touch()
        time.sleep(0.5)
    return serve(message, context)
