"""Runs the named suites, or all of them, and prints each as a Markdown table."""

import argparse
import importlib

SUITES = ("sqlite",)

parser = argparse.ArgumentParser(prog="python -m bench")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(SUITES)}")
parser.add_argument("--runs", type=int, default=5, help="alternating runs for each median")
arguments = parser.parse_args()
for name in arguments.suites or SUITES:
    if name not in SUITES:
        parser.error(f"there is no suite {name!r}; the suites are {', '.join(SUITES)}")
    print(f"\n## {name}\n\n| measure | result | goal |\n|---|---|---|", flush=True)
    importlib.import_module(f"bench.{name}").main(arguments.runs)
