"""``workbench run``: papermill, with the parameters' names checked and their values typed."""

import argparse
import os
import shlex
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("notebook", metavar="NOTEBOOK", help="a file, or the name of a shipped notebook")
    parser.add_argument("output", metavar="OUTPUT", nargs="?", type=Path, help="an .ipynb; default: NAME.out.ipynb")
    pair = {"nargs": 2, "action": "append", "default": [], "metavar": ("NAME", "VALUE")}
    parser.add_argument("-p", "--parameters", help="a value, converted to the parameter's type", **pair)  # type: ignore[arg-type]
    parser.add_argument("-r", "--parameters_raw", help="a value that stays a string", **pair)  # type: ignore[arg-type]
    parser.add_argument("-f", "--parameters_file", action="append", default=[], type=Path, help="a YAML file")
    parser.add_argument("-y", "--parameters_yaml", action="append", default=[], help="YAML on the command line")
    parser.add_argument("-q", "--quiet", action="store_true", help="do not repeat what the cells print")


def main(args: argparse.Namespace) -> int:
    from workbench.cli import locations, parameters, running

    path = locations.find_notebook(args.notebook)
    declared = parameters.declared(path)
    values: dict[str, object] = {}
    for file in args.parameters_file:
        values |= parameters.from_file(file, declared)
    for text in args.parameters_yaml:
        values |= parameters.from_yaml(text, declared, "-y")
    values |= {name: parameters.find(name, declared).from_text(text) for name, text in args.parameters}
    values |= dict(args.parameters_raw)
    output = args.output or Path(f"{path.stem}.out.ipynb")
    try:
        running.run_notebook(path, output, values, echo=not args.quiet)
    except SystemExit:
        print("Ended by SIGTERM. The same command continues from what has been saved.", file=sys.stderr)
        raise
    if str(output) != os.devnull:
        print(f"Saved {output}. Open it with: jupyter lab {shlex.quote(str(output))}")
    return 0
