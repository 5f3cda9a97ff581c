"""Our int8 before the decoder: the package of that commit, in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from numbakern.speedtest.timing import Skip

COMMIT = "2a56b0e"
_ANSWERING = """
import json, os, sys, torch, numbakern
from numbakern.integrations.transformers import Int8Config
from transformers import AutoModelForCausalLM

assert os.path.samefile(numbakern.__path__[0], "numbakern")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=Int8Config())
for line in sys.stdin:
    ids = torch.tensor(json.loads(line))
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False)
    print("done", flush=True)
"""


def unpack(commit, folder):
    command = ["git", "-C", Path(__file__).parent.parent, "archive", commit, "numbakern"]
    if (archive := subprocess.run(command, capture_output=True)).returncode:
        raise Skip(f"this clone lacks the commit {commit}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


@contextmanager
def prompted(name):
    """A function that takes rows of tokens, and returns once the model has chosen the next."""
    with tempfile.TemporaryDirectory() as folder:
        unpack(COMMIT, folder)
        with subprocess.Popen(
            [sys.executable, "-c", _ANSWERING, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": folder},
            text=True,
        ) as child:

            def prompt(rows):
                print(json.dumps(rows), file=child.stdin, flush=True)
                if child.stdout.readline() != "done\n":
                    raise RuntimeError(f"numbakern at {COMMIT} did not answer")

            yield prompt
