"""Install defrag into .venv, and pack the source of Python's standard library into out/."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TOKENIZER = "openai-community/gpt2"

if not PYTHON.exists():
    venv.create(ROOT / ".venv", with_pip=True)
print("Installing defrag into .venv", flush=True)
subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "--editable", ROOT], check=True)

fetch = f"import huggingface_hub as hub; hub.hf_hub_download({TOKENIZER!r}, 'tokenizer.json')"
if subprocess.run([PYTHON, "-c", fetch], capture_output=True).returncode:
    print(f"{TOKENIZER} could not be downloaded; using the built-in 'bytes' tokenizer")
    TOKENIZER = "bytes"

command = ["pack", sysconfig.get_path("stdlib"), "--include", "*.py"]
for skipped in (
    "site-packages",
    "test",
    "tests",
):  # the tests hold files that are broken on purpose
    command += ["--exclude", skipped]
command += ["-o", "out", "--tokenizer", TOKENIZER, "--chunk-size", "8192", *sys.argv[1:]]
print("defrag", subprocess.list2cmdline(command).replace("*.py", "'*.py'"), flush=True)
if status := subprocess.run([PYTHON, "-m", "defrag", *command]).returncode:
    sys.exit(status)
print(f"\nLook inside a chunk: {os.path.relpath(PYTHON.with_name('defrag'))} show out")
