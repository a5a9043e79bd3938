"""Write the manual's two generated pages. Run it as `python -m docs_tools.generate_reference`.

With --check, it writes nothing, and fails if a page differs from what it would write.
"""

import argparse
import sys

from docs_tools import command_line_page, python_page
from docs_tools.source import ROOT

COMMAND = "python -m docs_tools.generate_reference"
NOTICE = f"<!-- This page is generated. To change it, edit the code and run `{COMMAND}`. -->"


def build_pages() -> dict[str, str]:
    """Return the text of each page, by its path within the repository."""
    blocks_by_path = {
        "docs/reference/command-line.md": command_line_page.build(),
        "docs/reference/python.md": python_page.build(),
    }
    pages = {}
    for path, (title, *blocks) in blocks_by_path.items():
        # MkDocs finds a page's title only if it comes first.
        pages[path] = "\n\n".join(filter(None, [title, NOTICE, *blocks])) + "\n"
    return pages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="Only check that no page is stale.")
    only_check = parser.parse_args().check

    stale_paths = []
    for path, text in build_pages().items():
        file = ROOT / path
        if file.exists() and file.read_text(encoding="utf-8") == text:
            continue
        if only_check:
            stale_paths.append(path)
        else:
            file.write_text(text, encoding="utf-8", newline="\n")
            print(f"Wrote {path}.")
    if stale_paths:
        listed = ", ".join(stale_paths)
        sys.exit(f"These pages do not match the code: {listed}. Run `{COMMAND}` to update them.")


if __name__ == "__main__":
    main()
