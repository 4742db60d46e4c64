"""What the scripts that measure results share."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import untilt

# Some recorded figures were fitted within the limit on perplexity alone.
PERPLEXITY_ONLY = untilt.Guard(keep_task=False, max_reply_kl=None)


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--data", type=Path, default=Path("../shared/data"), help="the folder of public benchmark files")
    return made


def in_plain_transformers(checkpoint, data, prompts=()):
    """WikiText-2 test perplexity, and the first token of the reply to each prompt."""
    command = [
        sys.executable,
        Path(__file__).with_name("plain_check.py"),
        checkpoint,
        data / "wikitext-2-raw/wiki.test.raw",
    ]
    return json.loads(
        subprocess.run(command, input=json.dumps(prompts), text=True, stdout=subprocess.PIPE, check=True).stdout
    )
