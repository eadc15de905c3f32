"""A server that keeps all the updates that real sites send it, and tries to open a late one."""

from itertools import combinations

import numpy as np
import pytest
from real_sites import COMMANDS, Services, changed_app, missing_programs
from site_images import SITES
from test_secure_sums import is_uniform

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(missing_programs()), reason=f"needs {missing_programs()}"),
]

# It gives east up in round 1, and takes from that reply all the masks that the others reveal.
RECORDING = """
_fold, _remove = SecureSum.fold, masks.remove_masks
_late = []

def _record(self, task, reply):
    if task.kind == "train":
        vector, name = reply.tensors["masked"].numpy(), self._name(task.clients[0])
        np.save(f"FOLDER/{task.round}-{name}", vector)
        if (task.round, name) == (1, "east"):
            return _late.append(vector.copy())
    _fold(self, task, reply)

def _open_late(total, terms, context, survivors, seeds):
    if _late:
        key = masks.mask_key(seeds["east"], terms.run, "east")
        pairs, others = np.zeros_like(total), {name: terms.offers[name] for name in survivors}
        masks.add_pair_masks(pairs, key, context, "east", others)
        np.save("FOLDER/late", _late.pop() - pairs)
    _remove(total, terms, context, survivors, seeds)

SecureSum.fold, masks.remove_masks = _record, _open_late
"""


def test_all_that_the_server_records_is_uniform(root, tmp_path_factory, tmp_path):
    app = changed_app(tmp_path / "app", "app = None\n")
    with (app / "fedquad_flwr/deployment/secure_sum.py").open("a") as file:
        file.write(RECORDING.replace("FOLDER", str(tmp_path)))
    with Services(tmp_path_factory.mktemp("recorded")) as services:
        services.open(root, SITES)
        for overrides in ("rounds=1 output=run", "resume=run rounds=2"):
            run = f"flwr run . sites --stream --run-config \"overrides='{overrides}'\""
            said = services.server.do("flwr-run", f"{COMMANDS['everyone']}cd {app}\n{run}")
            assert "FedQuad finished" in said
    sent = [np.load(each) for each in tmp_path.glob("[12]-*.npy")]
    assert len(sent) == 6 and all(map(is_uniform, [*sent, np.load(tmp_path / "late.npy")]))
    assert all(is_uniform(a - b) and is_uniform(a + b) for a, b in combinations(sent, 2))
