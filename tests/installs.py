"""Read the requirements in pyproject.toml, and build environments that hold only what a user has."""

import re
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from support import write

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pin_lowest_bounds():
    """Return the base dependencies, each pinned to the oldest release that it admits."""
    return [line.replace(">=", "==", 1) for line in PROJECT["dependencies"]]


def find_page_requirements(text):
    """Return the base dependencies, and whatever else a page of the docs tells its reader to install.

    A page may say "the `x` extra", `pip install '.[x]'` or `pip install y`.
    """
    extras = re.findall(r"`(\w+)`\s+extra\b", text)
    packages = []
    for command in re.findall(r"`pip\s+install\s+([^`]+)`", text):
        for quoted_word in command.split():
            word = quoted_word.strip("'\"")
            if word.startswith("."):
                extras += re.findall(r"\w+", word)
            elif not word.startswith("-"):
                packages.append(word)
    optional = [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    return [*PROJECT["dependencies"], *optional, *packages]


def resolve_installed(requirements):
    """Return, by name, the installed distributions that pip would install for these requirements."""
    distributions = {}
    visited = set()
    pending = [(line, "") for line in requirements]
    while pending:
        line, parent_extra = pending.pop()
        requirement = Requirement(line)
        if requirement.marker and not requirement.marker.evaluate({"extra": parent_extra}):
            continue
        installed = distribution(requirement.name)
        distributions[installed.name] = installed
        for extra in ("", *requirement.extras):
            if (installed.name, extra) not in visited:
                visited.add((installed.name, extra))
                pending += [(line, extra) for line in installed.requires or ()]
    return distributions


def create_environment(requirements, folder):
    """Create a venv of links to this checkout and to these requirements alone. Return its `bin`."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    links = {name: ROOT / name for name in ("defrag", "retrievers")}
    for installed in resolve_installed(requirements).values():
        top_names = set(re.findall(r"^[^,/\n]+", installed.read_text("RECORD"), re.MULTILINE))
        links |= {name: installed.locate_file(name) for name in top_names - {"..", "__pycache__"}}
    for name, target in links.items():
        (site / name).symlink_to(target)
    scripts = folder / "bin"
    write(scripts / "defrag", f'#!/bin/sh\nexec "{scripts}/python" -Pm defrag "$@"\n').chmod(0o755)
    return scripts
