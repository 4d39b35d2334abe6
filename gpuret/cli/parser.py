"""The commands and their arguments."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from gpuret import __version__
from gpuret.runtime.errors import UsageError

_SOURCES = "folders, images, archives, or lists of them, as paths or URLs"


class _Parser(argparse.ArgumentParser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Also take queries that follow an option. In Python 3.11, argparse has by then settled for none."""
        parsed, rest = self.parse_known_args(args, namespace)
        if rest and not any(word.startswith("-") for word in rest):
            if hasattr(parsed, "queries") and isinstance(parsed.queries, list):
                parsed.queries, rest = parsed.queries + rest, []
            elif getattr(parsed, "other", "") is None:
                parsed.other, *rest = rest
        if rest:
            self.error(f"unrecognized arguments: {' '.join(rest)}")
        return parsed

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not OPTION=VALUE")
    return name.strip().replace("-", "_"), value


def _range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not LO:HI, such as 0:4095") from None
    return low, high


def _bands(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 3,2,1") from None


def _box(text: str) -> tuple[int, ...]:
    try:
        left, top, width, height = map(int, text.strip("[]()").split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not LEFT,TOP,WIDTH,HEIGHT, such as 40,80,128,128") from None
    return left, top, width, height


def _picture_rules(parser: argparse.ArgumentParser, tiles: bool = True) -> None:
    add = parser.add_argument_group("pictures").add_argument
    if tiles:
        add("--tile", type=int, metavar="N", help="cut each picture into N x N tiles")
        add("--stride", type=int, metavar="M", help="start a tile every M pixels")
        add("--no-edges", action="store_const", const=False, dest="edges", help="add no tiles to reach the edges")
        add("--pages", choices=["all", "first"], help="which pages of a TIFF are pictures (all)")
    add("--gray", action="store_const", const=True, help="use luminance only")
    add("--max-side", type=int, metavar="N", help="shrink larger pictures to this longer side")
    add("--max-area", type=int, metavar="N", help="read only N pixels of a larger picture, in windows")
    _value_rules(add)


def _value_rules(add: Callable[..., object]) -> None:
    add("--range", type=_range, dest="value_range", metavar="LO:HI", help="the values of black and white")
    add("--no-data", type=float, metavar="VALUE", help="a value that stands for a missing pixel")
    add("--bands", type=_bands, metavar="I[,J,K]", help="one or three bands to use, counted from 0")
    add("--max-pixels", type=int, metavar="N", help="refuse files of more pixels (1073741824)")


def _workers(parser: argparse.ArgumentParser) -> None:
    what = "decoding processes; 0 decodes in this one. By default they follow the cores, and a small job has none"
    parser.add_argument("--workers", type=int, metavar="N", help=what)


def _query_rules(parser: argparse.ArgumentParser) -> None:
    what = "the queries' values of black and white, if they are not the index's"
    parser.add_argument("--range", type=_range, dest="value_range", metavar="LO:HI", help=what)
    _workers(parser)


def _source_paths(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help=_SOURCES)
    add(
        "--include",
        action="append",
        metavar="GLOB",
        help="take only files that match, such as '*.tif'; may be repeated",
    )
    add("--exclude", action="append", metavar="GLOB", help="leave out files and folders that match; may be repeated")


def _sources(parser: argparse.ArgumentParser, methods: str, required: bool = False) -> None:
    add = parser.add_argument
    _source_paths(parser)
    add("--method", metavar="NAME", required=required, help=methods)
    add("--set", type=_option, action="append", default=[], metavar="OPTION=VALUE", help="an option of the method")
    _workers(parser)
    _picture_rules(parser)


def _neighbours(parser: argparse.ArgumentParser, required: bool) -> None:
    how_many = parser.add_mutually_exclusive_group(required=required).add_argument
    how_many("-k", type=int, help="the number of neighbours" + " (16)" * (not required))
    how_many("--radius", type=float, metavar="R", help="all neighbours within this distance")
    parser.add_argument("--shortlist", type=int, metavar="M", help="copula methods: score only M candidates exactly")
    _rerank(parser)


def _rerank(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rerank", choices=["diffusion"], help="reorder along the collection's neighbour graph")


def _labels(parser: argparse.ArgumentParser, required: bool = True) -> None:
    what = "classes: the picture a tile came from, its folder, a table of paths and labels, or labelled shards"
    parser.add_argument("--labels", required=required, metavar="source|folder|PATH", help=what)


def _scoring(parser: argparse.ArgumentParser, default: str = "") -> None:
    parser.add_argument("--queries", type=int, metavar="N", help="score a sample of N queries" + default)
    parser.add_argument("--leave-out", action="store_true", help="drop each query from its own ranking")


def _strict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="fail at the first picture that cannot be used")


def _query_box(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--box", type=_box, metavar="LEFT,TOP,WIDTH,HEIGHT", help="use only this part of each query")


def _overwrite(add: Callable[..., object]) -> None:
    add("--overwrite", action="store_true", help="also replace a file that is not an earlier output, or was changed")


def _task_outputs(parser: argparse.ArgumentParser, arrays: bool = False, prints: bool = True) -> None:
    add = parser.add_argument_group("outputs").add_argument
    if prints:
        add("--format", choices=["table", "csv", "json"], help="of what is printed (table); csv and json are complete")
    what = "write the result as " + ".npz, " * arrays + ".csv, .json or .parquet" + " instead of printing it" * prints
    add("-o", "--output", metavar="FILE", help=what)
    add("--html", metavar="FILE", help="also write a page")
    _overwrite(add)


def _task_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    sub = command(
        "duplicates", "find the copies that are safe to drop, and the pictures that are only similar", index=False
    )
    _source_paths(sub)
    sub.add_argument("--against", nargs="+", action="extend", metavar="SOURCE", help="find only what is like these")
    what = "the loosest to look for; only identical files and copies are dropped (similar)"
    sub.add_argument("--level", choices=["identical", "copy", "similar"], default="similar", help=what)
    sub.add_argument("--drop-list", metavar="FILE", help="write the paths of the copies to drop; nothing is deleted")
    _strict(sub)
    _value_rules(sub.add_argument_group("pictures").add_argument)
    _workers(sub)
    _task_outputs(sub)

    sub = command("locate", "find the regions of an index's pictures where a texture occurs")
    sub.add_argument("queries", nargs="+", metavar="QUERY")
    _query_box(sub)
    sub.add_argument("-k", type=int, default=5, help="the number of regions for each query (5)")
    _query_rules(sub)
    _task_outputs(sub)

    sub = command("classify", "label new or unlabelled pictures, or if there are none, list the likely wrong labels")
    sub.add_argument("queries", nargs="*", metavar="QUERY")
    _labels(sub)
    sub.add_argument("--no-unknown", action="store_true", help="give the nearest class even to what resembles nothing")
    _query_rules(sub)
    _task_outputs(sub)

    sub = command("outliers", "rank an index's pictures, or new ones against it, from the oddest down")
    sub.add_argument("queries", nargs="*", metavar="QUERY")
    sub.add_argument(
        "-k", type=int, help="score by the plain mean over this many neighbours, which lets rare kinds hide"
    )
    _query_rules(sub)
    _task_outputs(sub)

    sub = command("cluster", "divide an index's rows into groups of like ones")
    how_many = sub.add_mutually_exclusive_group().add_argument
    how_many("-n", type=int, help="the number of clusters; by default it is found")
    how_many("--resolution", type=float, metavar="R", help="below 1 finds fewer clusters, and above 1 more (1)")
    sub.add_argument("--seed", type=int, default=0, help="of the order in which rows are visited (0)")
    _task_outputs(sub)


def _device(add: Callable[..., object]) -> None:
    add("--device", default="auto", metavar="auto|cpu|cuda|cuda:N", help="auto takes CUDA if there is one")


def make_parser() -> argparse.ArgumentParser:
    """The parser of all commands."""
    parser = _Parser(prog="gpuret", description="Retrieve images by texture, on a GPU or a CPU.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gpuret {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, about: str, *, index: bool = True, output: str = "", computes: bool = True
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=about, description=about[0].upper() + about[1:] + ".", allow_abbrev=False)
        if index:
            sub.add_argument("index", metavar="INDEX")
        if output:
            sub.add_argument("-o", "--output", required=True, metavar=output)
        if output.startswith("FILE"):
            _overwrite(sub.add_argument)
        if computes:
            add = sub.add_argument_group("resources").add_argument
            _device(add)
            add("--memory", metavar="SIZE", help="working memory beside features and results, such as 2G")
        return sub

    sub = command("demo", "index, search and score a few bundled pictures, and run each task", index=False)
    sub.add_argument("-o", "--output", default="gpuret-demo", metavar="DIR")
    _overwrite(sub.add_argument)

    sub = command(
        "index", "index pictures; run it again to resume, or to add new and changed files", index=False, output="INDEX"
    )
    _sources(sub, "copula (default), signature, dinov2, hybrid, or another of those that gpuret info lists")
    sub.add_argument("--params", metavar="FILE.json", help="a method and options written by gpuret tune")
    _strict(sub)
    sub.add_argument("--prune", action="store_true", help="drop the rows of files that have gone from these sources")

    sub = command("import", "index vectors that were made elsewhere", index=False, output="INDEX", computes=False)
    sub.add_argument("files", nargs="+", metavar="FILE|FOLDER", help=".npy, .npz, .parquet, .safetensors, .pt, .fvecs")
    sub.add_argument("--keys", metavar="FILE|FOLDER", help="a key for each vector; by default the files' own")
    sub.add_argument("--distance", choices=["euclidean", "cosine"], help="by default the index's own, or euclidean")
    sub.add_argument("--array", metavar="NAME", help="which of a file's arrays or columns holds the vectors")
    sub.add_argument("--memory", metavar="SIZE", help="working memory beside the keys, such as 1G")

    sub = command("search", "find the rows nearest to pictures, to keys, or to a file of vectors")
    sub.add_argument("queries", nargs="*", metavar="QUERY")
    sub.add_argument("--key", action="append", help="search with a row of the index; may be repeated")
    _query_box(sub)
    _neighbours(sub, required=False)
    _query_rules(sub)
    _task_outputs(sub, arrays=True)

    sub = command("pairwise", "write the matrix of all distances", output="FILE.npy")
    sub.add_argument("other", nargs="?", metavar="OTHER_INDEX")
    sub.add_argument("--html", metavar="FILE", help="also write a page with a heat map")

    sub = command("knn", "write every row's nearest neighbours")
    sub.add_argument("other", nargs="?", metavar="OTHER_INDEX", help="look for them among this index's rows")
    _neighbours(sub, required=True)
    _task_outputs(sub, arrays=True, prints=False)

    _task_commands(command)

    sub = command("evaluate", "score retrieval against labels")
    _labels(sub)
    _rerank(sub)
    _scoring(sub)
    sub.add_argument("--plot", metavar="FILE", help="draw the rate against K and by class")
    _task_outputs(sub)

    sub = command("compare", "score several methods on labelled pictures, with their time and bytes", index=False)
    _source_paths(sub)
    _labels(sub)
    sub.add_argument("--methods", metavar="A,B", help="by default all that need no pretrained network")
    what = "an option of one method"
    sub.add_argument("--set", type=_option, action="append", default=[], metavar="METHOD.OPTION=VALUE", help=what)
    _scoring(sub, " (1000)")
    sub.add_argument("--plot", metavar="FILE", help="draw the rate against K and against time")
    _strict(sub)
    _workers(sub)
    _picture_rules(sub)
    _task_outputs(sub)

    _labels(command("heatmap", "draw the matrix, ordered by label or by clustering", output="FILE.png"), required=False)

    command("remove", "drop rows", computes=False).add_argument("keys", nargs="+", metavar="KEY")
    sub = command("merge", "add other indexes' rows to an index", computes=False)
    sub.add_argument("others", nargs="+", metavar="OTHER_INDEX")
    sub.add_argument("-o", "--output", metavar="NEW_INDEX", help="write here, and leave INDEX as it is")
    command("compact", "rewrite an index without its removed and replaced rows", computes=False)
    command("verify", "check every file of an index against its checksum", computes=False)
    sub = command("relocate", "say where a source's files are now", computes=False)
    sub.add_argument("source", metavar="SOURCE", help="its label, as gpuret info shows it")
    sub.add_argument("folder", metavar="FOLDER")
    command("export", "write keys and features as plain arrays", output="FILE.npz", computes=False)

    sub = command(
        "tune", "fit a correlogram's thresholds and weights to labelled pictures", index=False, output="FILE.json"
    )
    _sources(sub, "gwc, wc or ewc", required=True)
    _labels(sub)
    sub.add_argument("--generations", type=int, default=150, metavar="N", help="of the optimiser (150)")
    sub.add_argument("--held-out", nargs="+", metavar="SOURCE", help="report on these, not on a third of the sources")

    sub = command("diagnose", "show how well the models suit a picture", index=False, output="FILE.png")
    sub.add_argument("image", metavar="IMAGE")
    sub.add_argument("--level", type=int, default=2, help="the DT-CWT level (2)")
    _picture_rules(sub, tiles=False)
    _workers(sub)

    about = "try each kernel against its PyTorch twin, and print all that a bug report needs"
    sub = command("check", about, index=False, computes=False)
    _device(sub.add_argument)
    _task_outputs(sub)

    sub = command(
        "info", "describe an index, or this machine's methods, devices and versions", index=False, computes=False
    )
    sub.add_argument("index", nargs="?", metavar="INDEX")
    return parser
