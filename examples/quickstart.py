"""Install defrag into .venv, and pack the source of Python's standard library into out/.

Any arguments are passed on to `defrag pack`.
"""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TOKENIZER = "openai-community/gpt2"
FILES_SHOWN = 6


def main() -> None:
    install_defrag()
    pack_standard_library(choose_tokenizer())
    print_gains()
    print_largest_group()


def install_defrag() -> None:
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True)
    print("Installing defrag into .venv", flush=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "--editable", ROOT], check=True)


def choose_tokenizer() -> str:
    """Return the name of GPT-2's tokenizer if it can be downloaded, or else of the built-in one."""
    program = f"import huggingface_hub as hub; hub.hf_hub_download({TOKENIZER!r}, 'tokenizer.json')"
    download = subprocess.run([PYTHON, "-c", program], capture_output=True)
    if download.returncode == 0:
        return TOKENIZER
    print(f"{TOKENIZER} could not be downloaded; using the built-in 'bytes' tokenizer")
    return "bytes"


def pack_standard_library(tokenizer: str) -> None:
    """Print the `defrag pack` command and run it. If it fails, exit with its status."""
    arguments = ["pack", sysconfig.get_path("stdlib"), "--include", "*.py"]
    # The tests hold files that are broken on purpose.
    for folder in ("site-packages", "test", "tests"):
        arguments += ["--exclude", folder]
    arguments += ["-o", "out", "--tokenizer", tokenizer, "--chunk-size", "8192", *sys.argv[1:]]
    print("defrag", subprocess.list2cmdline(arguments).replace("*.py", "'*.py'"), flush=True)
    process = subprocess.run([str(PYTHON), "-m", "defrag", *arguments])
    if process.returncode:
        sys.exit(process.returncode)


def print_gains() -> None:
    """Print how the packing compares with a random one."""
    report = run_for_json("report", "out")
    packed = report["packed"]
    related_share = packed["related_context"] or 0
    print(
        f"\nWhat you gained: {related_share:.0%} of the tokens follow a related file that the model "
        f"may look at, and {packed['documents_cut']:,} files are cut where random packing cuts "
        f"{report['random']['documents_cut']:,}, for {1 - packed['fill']:.1%} of padding."
    )


def print_largest_group() -> None:
    """Print the largest group of related files in the chunk that `defrag show` picks."""
    spans = run_for_json("show", "out")
    group, size = Counter(span["group"] for span in spans).most_common(1)[0]
    chunk = spans[0]["chunk"]
    print(f"\nChunk {chunk} has a group of {size} files, which the model reads together:")
    members = [span for span in spans if span["group"] == group]
    for span in members[:FILES_SHOWN]:
        line = f"  {span['id']}"
        if span["shared_terms"]:
            line += f"   shares with those before it: {', '.join(span['shared_terms'])}"
        print(line)
    print(f"All of it: {os.path.relpath(PYTHON.with_name('defrag'))} show out")


def run_for_json(*arguments: str) -> Any:
    """Run a defrag command with --json, and return its parsed output."""
    command = [str(PYTHON), "-m", "defrag", *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


if __name__ == "__main__":
    main()
