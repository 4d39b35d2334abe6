"""The check of all files that a command is to write, made before any of its work."""

import os
from argparse import Namespace

from gpuret.hits import graph_format
from gpuret.report.outputs import check_output
from gpuret.report.result import table_format
from gpuret.runtime.errors import require

_OUTPUTS = ("output", "html", "plot", "drop_list")
_INPUTS = ("sources", "against", "held_out", "queries", "image", "labels")


def _paths(args: Namespace, names: tuple[str, ...]) -> list[str]:
    values = (getattr(args, name, None) for name in names)
    return [one for value in values for one in (value if isinstance(value, list) else [value]) if isinstance(one, str)]


def check_outputs(args: Namespace) -> None:
    """Raise GpuretError if an output has the wrong suffix, is named twice, or may not be written."""
    if "overwrite" not in args or args.command == "demo":  # these write folders, if anything
        return
    if plot := args.output if args.command in ("heatmap", "diagnose") else getattr(args, "plot", None):
        from gpuret.report.plots import plot_format

        plot_format(plot)
    if args.output and ("format" in args or args.command == "knn"):
        kind = (graph_format if args.command in ("search", "knn") else table_format)(args.output)
        printed = getattr(args, "format", None)
        require(printed in (None, kind), f"--format {printed} does not fit {args.output}; leave it out")
    outputs = list(filter(None, _paths(args, _OUTPUTS)))
    distinct = set(map(os.path.realpath, outputs))
    require(len(distinct) == len(outputs), "two outputs are one file; give each its own name")
    for path in outputs:
        check_output(path, _paths(args, _INPUTS), args.overwrite)
