import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from filelock import FileLock
from torchvision.datasets import CIFAR10

from fedquad_flwr.data.readers import download
from fedquad_flwr.errors import FedQuadError


@pytest.mark.parametrize(("stalls", "cause"), [(True, "timed out"), (False, "cut short")])
def test_a_download_that_stalls_or_breaks_ends_and_frees_the_lock(
    tmp_path, monkeypatch, stalls, cause
):
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "1000")
            self.end_headers()
            self.wfile.write(b"the start")
            over.wait(10 * stalls)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(CIFAR10, "url", f"http://127.0.0.1:{server.server_port}/a.tar.gz")
        monkeypatch.setattr(download, "SILENT_SECONDS", 0.2 if stalls else 10, raising=False)
        try:
            with pytest.raises(FedQuadError, match=rf"{cause}.*Set data\.path"):
                download.download("cifar10", tmp_path)
        finally:
            over.set()
            server.shutdown()
    assert not list(tmp_path.glob("*.gz"))
    with FileLock(tmp_path / "cifar10.lock", timeout=0) as lock:
        assert lock.is_locked
