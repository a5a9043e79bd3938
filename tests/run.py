"""Install all that the tests need into .venv, and run them. Arguments go to pytest.

--quick needs neither torch nor downloads.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run(*command):
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)


if not PYTHON.exists():
    venv.create(ROOT / ".venv", with_pip=True)
pip = (PYTHON, "-m", "pip", "install", "--quiet")
if "--quick" in sys.argv:
    run(*pip, "pytest", "pytest-xdist", "hypothesis", "--editable", ".")
else:
    run(*pip, "-r", "tests/requirements.txt", "--editable", ".[dense,torch,dask,delta,s3]")
run(PYTHON, "-m", "pytest", "--numprocesses", "2", *sys.argv[1:])
