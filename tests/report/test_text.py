"""Tables are rendered for a terminal and as Markdown, and users' text in them stays inert."""

import subprocess
import sys

from defrag.report.text import MARKDOWN, Table, render_table


def test_a_terminal_table_is_aligned_and_spells_out_control_characters():
    table = Table(["name", "n"], [["a\x1b\n", 1], ["b", 200]], upper_header=["", "x"])
    assert render_table(table).split("\n") == [
        "            x",
        "name        n",
        r"a\x1b\n     1",
        "b         200",
    ]


def test_a_markdown_table_escapes_markup():
    table = Table(["name", "n"], [["<b>|*", 1]])
    assert render_table(table, MARKDOWN).split("\n") == [
        "| name | n |",
        "| --- | --- |",
        r"| \<b\>\|\* | 1 |",
    ]


def test_the_modules_that_print_results_import_no_heavy_library():
    script = """
import sys, defrag.cli.tables, defrag.report.text
assert not {"numba", "numpy", "pyarrow"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
