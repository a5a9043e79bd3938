"""This module lets `python -m defrag` run the command line."""

from defrag.cli.commands import main

if __name__ == "__main__":
    main()
