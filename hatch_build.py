"""The build: hatchling's, and compiled kernels in the wheel. DEFRAG_BUILD_KERNELS=0 leaves them out.

It is a backend as well as a hook, because a hook's requirements would burden editable installs too.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from importlib.metadata import distributions
from pathlib import Path

from hatchling import build
from hatchling.build import *  # noqa: F403
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.requirements import Requirement
from packaging.version import Version

WITH_KERNELS = os.environ.get("DEFRAG_BUILD_KERNELS") != "0"
WARM = "from defrag.api.warm import warm; warm()"


def get_requires_for_build_wheel(config_settings=None):
    """Compiling runs defrag. Kernels fit one numba, so it is the one that pip is going to keep."""
    lines = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
    for wanted in map(Requirement, list(lines)):
        if wanted.name in ("numba", "llvmlite", "numpy"):
            found = distributions(name=wanted.name, path=[sysconfig.get_path("platlib")])
            kept = wanted.specifier.filter(Version(own.version).public for own in found)
            lines += [f"{wanted.name}<={version}" for version in kept]
    return build.get_requires_for_build_wheel(config_settings) + (lines if WITH_KERNELS else [])


class Kernels(BuildHookInterface):
    def initialize(self, version, build_data):
        self.scratch = tempfile.TemporaryDirectory()
        if version == "editable" or not WITH_KERNELS:
            return
        command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {self.root!r}); {WARM}"]
        flags = {"NUMBA_CACHE_DIR": self.scratch.name, "PYTHONDONTWRITEBYTECODE": "1"}
        if subprocess.run(command, env=os.environ | flags).returncode:
            self.app.display_warning("this wheel has no kernels; its first run will compile them")
            return
        for file in Path(self.scratch.name).glob("*/*.nbi"):
            build_data["force_include"][str(file)] = f"retrievers/{file.parent.name}/{file.name}"

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()
