import pytest
from flwr.supercore.task_identity import TaskIdentity
from near_sites import NearSites
from site_images import write_sites

from fedquad_flwr.deployment.host import SiteHost


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """Three sites whose classes differ."""
    return write_sites(tmp_path_factory.mktemp("hospital-images"))


@pytest.fixture
def near(tmp_path, monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    monkeypatch.setattr("fedquad_flwr.flower.client.log_through_flower", lambda: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("fedquad_flwr.flower.transport.POLL_SECONDS", 0.01)
    sites = NearSites(tmp_path)
    monkeypatch.setattr(SiteHost, "protect", sites.spying_on(SiteHost.protect))
    return sites


@pytest.fixture
def no_page(monkeypatch):
    """Drawing a run's page takes longer than these runs do."""
    monkeypatch.setattr("fedquad_flwr.report.run_page.write_run_page", lambda path: None)


@pytest.fixture
def no_noise(monkeypatch):
    """As if the sites had plenty of images, so that a solved head has its simulation's bits."""
    monkeypatch.setattr("fedquad_flwr.privacy.noise.STRENGTH", 0)
