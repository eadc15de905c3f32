"""On a site's PYTHONPATH, this kills the SuperNode once, at the task that DIE_AT names.

`DIE_AT="train 2,deal 3"` sends SIGKILL when the replies to these are made, and before they leave.
"""

import os
import signal
import sys
from pathlib import Path

if sys.orig_argv[3:4] == ["fedquad_flwr.flower.supernode"]:
    from fedquad_flwr.deployment.site_log import SiteLog

    def around(self, answer, task, around=SiteLog.around):
        reply, step = around(self, answer, task), f"{task.kind} {task.round}"
        if step in os.environ["DIE_AT"].split(",") and not (mark := Path(f"died {step}")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return reply

    SiteLog.around = around
