import subprocess
import sys
from pathlib import Path

from untilt.methods import METHODS
from untilt.settings import tag


def test_every_method_gives_the_same_edit_over_two_devices():
    done = subprocess.run([sys.executable, Path(__file__).with_name("two_devices.py")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(done.stdout.split()) >= {tag(method, "method") for method in METHODS} - {"auto", "saved"}
