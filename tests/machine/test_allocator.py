"""What a process keeps of the memory that it has freed."""

import platform
import subprocess
import sys

import pytest

KEPT_MEGABYTES = """
import sys, threading, psutil
from fedquad_flwr import allocator
for name in sys.argv[1:]:
    getattr(allocator, name)()
before = psutil.Process().memory_info().rss
thread = threading.Thread(target=lambda: b"1" * (300 << 20))
thread.start()
thread.join()
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
@pytest.mark.parametrize(
    ("calls", "kept"),
    [(["keep_freed_memory"], 0), (["keep_all_freed_memory", "keep_freed_memory"], 300)],
)
def test_a_threads_large_buffer_is_kept_only_when_all_is(calls, kept):
    said = subprocess.check_output([sys.executable, "-c", KEPT_MEGABYTES, *calls])
    assert int(said) == pytest.approx(kept, abs=10)
