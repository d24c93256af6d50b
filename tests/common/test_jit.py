import subprocess
import sys

SCRIPT = """
import resource, sys
from shm_daemon.common.jit import jit

if "full" in sys.argv:
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

@jit
def double_value(x):
    return 2 * x

print(double_value(21), sum(double_value.stats.cache_hits.values()))
"""


def test_kernel_runs_on_full_disk_and_is_cached_once_space_is_free(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    outputs = [
        subprocess.check_output([sys.executable, script, disk_state], text=True).split()
        for disk_state in ("full", "free", "free")
    ]
    assert outputs == [["42", "0"], ["42", "0"], ["42", "1"]]


def test_processes_that_start_together_compile_a_kernel_once(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    command = [sys.executable, script]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(process.communicate()[0] for process in processes) == ["42 0\n", "42 1\n"]
