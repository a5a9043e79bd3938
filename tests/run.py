"""Install all that the tests need, and run them. Any arguments are passed on to pytest.

The whole suite runs in .venv, with every extra. With --quick, the tests that need neither torch nor
a download run in .venv-base, which holds only what `pip install .` gives a user. That includes a
newer `tokenizers` than transformers allows, so the two runs check different versions of it.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command):
    status = subprocess.run(command, cwd=ROOT).returncode
    if status != 0:
        sys.exit(status)


if "--quick" in sys.argv:
    environment = ROOT / ".venv-base"
    requirements = ["pytest", "pytest-xdist", "hypothesis", "--editable", "."]
else:
    environment = ROOT / ".venv"
    requirements = [
        "-r",
        "tests/requirements.txt",
        "--editable",
        ".[dense,torch,dask,ray,delta,s3]",
    ]

python = environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
if not python.exists():
    venv.create(environment, with_pip=True)
run(python, "-m", "pip", "install", "--quiet", *requirements)
run(python, "-m", "pytest", "--numprocesses", "2", *sys.argv[1:])
