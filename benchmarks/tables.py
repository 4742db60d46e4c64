"""Reruns every table on `influence`: classifiers, the sentiment recipe, StereoSet and CrowS-Pairs."""

import subprocess
import sys
from pathlib import Path

from common import parser

data = parser(__doc__).parse_args().data
for script in ("classifiers.py", "sentiment.py", "stereotypes.py"):
    subprocess.run([sys.executable, Path(__file__).with_name(script), "--data", data], check=True)
