"""Train one small model from scratch on each packing and attention mode, and score held-out documents.

CORPUS is JSONL with `text`, and perhaps `id` and a list of linked ids. Nothing is downloaded.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from common import CorpusParser
from trial import arms
from trial.data import prepare
from trial.presets import PRESETS, Preset
from trial.run import result
from trial.tables import tables

from defrag._options.settings import Settings
from defrag._plan.packer import Packer


def arguments() -> argparse.Namespace:
    style = argparse.RawDescriptionHelpFormatter
    parser = CorpusParser(description=__doc__, epilog=arms.__doc__, formatter_class=style)
    parser.add_argument(
        "--arms", nargs="*", default=["related:group", "related:chunk"], metavar="ARM"
    )
    parser.add_argument("--preset", choices=PRESETS, default="small")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--link-field", default="links")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, each on one core")
    parser.add_argument("--keep", type=Path, default=Path("build/trial"), help="for finished runs")
    for name, kind in Preset.__annotations__.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=kind, help="in place of the preset's"
        )
    args = parser.parse_args()
    if args.seeds < 3:
        parser.error("--seeds must be at least 3, or the intervals mean little")
    for name in args.arms:  # so that a mistake shows before the hours of training
        try:
            Packer(Settings.of(2, arms.Arm(name).options))
        except ValueError as error:
            parser.error(f"arm {name}: {error}")
    return args


def main() -> None:
    args = arguments()
    changes = {name: value for name in Preset._fields if (value := getattr(args, name))}
    preset = PRESETS[args.preset]._replace(**changes)
    names = list(dict.fromkeys([*arms.BASELINES, *args.arms]))
    args.keep.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool,
    ):
        data = prepare(args.corpus, preset, args.link_field, Path(scratch))
        run = partial(result, data=data, preset=preset, folder=args.keep)
        runs = {name: pool.map(run, [name] * args.seeds, range(args.seeds)) for name in names}
        results = {name: list(found) for name, found in runs.items()}
    if len({int(run["tokens"]) for runs in results.values() for run in runs}) > 1:
        raise SystemExit("an arm leaves tokens out, so the arms cannot be compared")
    print(preset, "", *tables(results, data), sep="\n")


if __name__ == "__main__":
    main()
