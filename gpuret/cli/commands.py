"""One function a command: arguments in, a call to the library, printing out."""

import json
import os
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gpuret
from gpuret.cli.outputs import check_outputs
from gpuret.cli.printing import print_brief, print_figures, print_hits, print_table, print_whole, visible
from gpuret.decode.rules import Rules
from gpuret.hits import Hits
from gpuret.index import Index
from gpuret.jobs import upkeep
from gpuret.jobs.indexing import Summary, index_into
from gpuret.kernels import kernel_name
from gpuret.kernels.fallback import STRICT, KernelFailure
from gpuret.methods import WITHOUT_WEIGHTS, make_method, method_names
from gpuret.report.outputs import output_file
from gpuret.report.page import Report, render, save_page
from gpuret.report.result import TableResult, counted
from gpuret.runtime.device import resolve_device
from gpuret.runtime.errors import GpuretError, StoreError, require
from gpuret.runtime.options import OptionText
from gpuret.runtime.progress import log, size_text
from gpuret.runtime.ranks import launched_team
from gpuret.search.matrix import matrix
from gpuret.sources.storage import open_file
from gpuret.store.folder import Folder


def dispatch(args: Namespace) -> None:
    """Run the function of this module that has the command's name."""
    check_outputs(args)
    try:
        globals()["import_vectors" if args.command == "import" else args.command](args)
    except torch.OutOfMemoryError:
        raise GpuretError(
            "the device is out of memory even in the smallest blocks; free it, or use --device cpu"
        ) from None
    except torch.AcceleratorError as error:
        cause = str(error).partition("\n")[0]
        raise GpuretError(f"the GPU failed ({cause}); run gpuret check, and then the same command again") from None
    except KernelFailure as error:
        raise GpuretError(f"{error}; unset {STRICT} to let PyTorch do that work") from None


def _resources(args: Namespace) -> dict[str, Any]:
    device = resolve_device(args.device)
    log.info("device %s, %s kernels", device, kernel_name(device))
    return {"device": device, "memory": args.memory}


def _load(args: Namespace) -> Index:
    Folder(args.index).manifest()
    return Index.load(args.index, **_resources(args))


def _rules(args: Namespace) -> dict[str, Any]:
    return {field.name: getattr(args, field.name, None) for field in fields(Rules)}


def _settings(args: Namespace) -> dict[str, Any]:
    values = {}
    if path := getattr(args, "params", None):
        try:
            with open_file(path) as file:
                tuned = json.load(file)
            values = {"method": tuned["method"], **tuned["options"]}
        except (ValueError, KeyError, TypeError) as error:
            raise GpuretError(f"{path} is not a file from gpuret tune ({error!r})") from None
        require(args.method in (None, values["method"]), f"{path} is for --method {values['method']}")
    for name, text in args.set:
        require(name not in vars(args) and name != "team", f"{name} is not an option of the method; see --help")
        values[name] = OptionText(text)
    given = {"method": args.method, **_rules(args)}
    return values | {name: value for name, value in given.items() if value is not None}


def _request(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("k", "radius", "shortlist", "rerank")}


def _reading(args: Namespace) -> dict[str, Any]:
    return {"value_range": args.value_range, "workers": args.workers}


def _patterns(args: Namespace) -> dict[str, Any]:
    return {"include": args.include, "exclude": args.exclude}


def _load_two(args: Namespace) -> tuple[Index, Index]:
    """The index of the rows and that of the columns, which is the same one unless another is named."""
    rows = _load(args)
    is_other = args.other and os.path.realpath(args.other) != os.path.realpath(args.index)
    return rows, Index.load(args.other, rows.device, args.memory) if is_other else rows


def index(args: Namespace) -> None:
    began = time.monotonic()
    with launched_team() as team:
        options = {"strict": args.strict, "prune": args.prune, "workers": args.workers, **_patterns(args)}
        if done := index_into(args.output, args.sources, team=team, **options, **_settings(args), **_resources(args)):
            log.info("%s: %s; %.1f s", args.output, _summary_text(done, args), time.monotonic() - began)


def _summary_text(done: Summary, args: Namespace) -> str:
    text = f"{done.rows:,} rows; {done.indexed:,} files indexed, {done.unchanged:,} unchanged"
    text += f", {done.moved:,} moved" * bool(done.moved) + f", {len(done.skipped):,} skipped"
    if done.skipped:
        text += f" (gpuret info {args.output} lists them)"
    if args.prune:
        text += f", {done.pruned:,} pruned"
    if done.left_out:
        text += f"; {done.left_out:,} tiles or pages left out as mostly missing or too small"
    if done.passed_over:
        counts = [f"{count:,} {suffix or 'without a suffix'}" for suffix, count in done.passed_over.items()]
        text += f"; passed over {', '.join(counts[:12])}" + (" and others" if len(counts) > 12 else "")
    return text


def import_vectors(args: Namespace) -> None:
    options = {"array": args.array, "memory": args.memory}
    done = gpuret.import_vectors(args.output, args.files, args.keys, args.distance, **options)
    counts = (f"{count:,}" for count in (done.rows, done.indexed, done.unchanged))
    log.info("%s: %s rows; %s vectors imported, %s unchanged", args.output, *counts)


def _deliver(args: Namespace, result: TableResult | Hits) -> None:
    """Write a result to the outputs that were named, and print it unless one of them is its table."""
    if args.output:
        result.save(args.output, overwrite=args.overwrite)
    if args.html:
        result.save_html(args.html, overwrite=args.overwrite)
    if args.output:
        return
    if args.format in ("csv", "json"):
        print_whole(result, args.format)
    elif isinstance(result, Hits):
        print_hits(result)
    else:
        print_brief(result)


def _finish(args: Namespace, result: TableResult | Hits) -> None:
    _deliver(args, result)
    log.info("%s", result.summary())


def _answer(args: Namespace, ask: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    """Give the results of the queries that can be used, and then fail if there were others."""
    _finish(args, result := ask(*arguments, **options, **_reading(args), strict=False))
    if result.skipped:
        (key, reason), others = next(iter(result.skipped.items())), len(result.skipped) - 1
        rest = f", nor for {counted(others, 'other query', 'other queries')}" if others else ""
        raise GpuretError(f"there is no result for {key} ({reason}){rest}")


def search(args: Namespace) -> None:
    require(bool(args.queries) != bool(args.key), "give either pictures to search for, or --key")
    require(not (args.key and args.box), "--box takes part of a picture, so it cannot be used with --key")
    if args.key:
        _finish(args, _load(args).search_keys(args.key, **_request(args)))
    else:
        _answer(args, _load(args).search, args.queries, box=args.box, **_request(args))


def pairwise(args: Namespace) -> None:
    require(not (args.html and args.other), "--html draws the matrix of one index; for two, use knn with --html")
    with launched_team() as team:
        rows, columns = _load_two(args)
        rows.write_pairwise(args.output, columns, team=team, overwrite=args.overwrite)
        keys = Path(args.output).with_suffix(".keys.json")
        log.info("%s: %s x %s distances, with their keys in %s", args.output, len(rows), len(columns), keys)
        if args.html and team.is_first:
            from gpuret.report import plots

            plot = plots.as_image(plots.heat_map(np.load(args.output, mmap_mode="r")))
            summary = f"The index has {len(rows):,} rows."
            summary += f" These are {plots.HEAT_MAP_ROWS:,}, evenly spread." * (len(rows) > plots.HEAT_MAP_ROWS)
            save_page(args.html, render([Report("Distances", summary, [], plot=plot)]), args.overwrite)


def knn(args: Namespace) -> None:
    require(args.output or args.html, "name a file to write, with -o or --html")
    with launched_team() as team:
        require(args.output or team.size == 1, "ranks share their work beside the output; name one with -o")
        rows, columns = _load_two(args)
        if args.output:
            hits = rows.write_knn(args.output, other=columns, **_request(args), team=team, overwrite=args.overwrite)
        else:
            hits = rows.knn(other=columns, **_request(args))
        if hits is None:
            return
        if args.html:
            hits.save_html(args.html, args.overwrite)
        counts = f"{hits.indices.numel():,}", f"{len(hits):,}"
        log.info("%s: %s neighbours of %s rows", args.output or args.html, *counts)
        for name, quantiles in hits.quantiles().items():
            listed = ", ".join(f"{share:.0%} {value:.3g}" for share, value in quantiles.items())
            log.info("distance quantiles, %s neighbours: %s", name, listed)


def duplicates(args: Namespace) -> None:
    how = {
        "level": args.level,
        "strict": args.strict,
        "bands": args.bands,
        "no_data": args.no_data,
        **_reading(args),
        **_patterns(args),
    }
    how |= {} if args.max_pixels is None else {"max_pixels": args.max_pixels}
    _finish(args, result := gpuret.duplicates(args.sources, args.against, **how, **_resources(args)))
    if args.drop_list:
        result.save_drop_list(args.drop_list, overwrite=args.overwrite)


def locate(args: Namespace) -> None:
    _answer(args, gpuret.locate, _load(args), args.queries, args.box, args.k)


def classify(args: Namespace) -> None:
    _answer(args, gpuret.classify, _load(args), args.labels, args.queries or None, unknown=not args.no_unknown)


def outliers(args: Namespace) -> None:
    _answer(args, gpuret.outliers, _load(args), args.queries or None, k=args.k)


def cluster(args: Namespace) -> None:
    _finish(args, gpuret.cluster(_load(args), args.n, resolution=args.resolution, seed=args.seed))


def evaluate(args: Namespace) -> None:
    how = {"leave_out": args.leave_out, "queries": args.queries, "rerank": args.rerank}
    scores = gpuret.evaluate(_load(args), args.labels, **how)
    if args.plot:
        scores.plot(args.plot, args.overwrite)
    _finish(args, scores)


def compare(args: Namespace) -> None:
    names = [name.strip() for name in args.methods.split(",") if name.strip()] if args.methods else WITHOUT_WEIGHTS
    options: dict[str, dict[str, Any]] = {name.replace("-", "_"): {} for name in names}
    for setting, value in args.set:
        name, _, option = setting.rpartition(".")
        require(name in options, f"--set {setting} must start with one of the methods compared, as in signature.dims")
        options[name][option] = OptionText(value)
    methods = [make_method(name, options[name.replace("-", "_")]) for name in names]
    how = {
        "leave_out": args.leave_out,
        "strict": args.strict,
        "workers": args.workers,
        **_rules(args),
        **_patterns(args),
    }
    how |= {} if args.queries is None else {"queries": args.queries}
    _finish(args, result := gpuret.compare(args.sources, args.labels, methods, **how, **_resources(args)))
    if args.plot:
        result.plot(args.plot, args.overwrite)


def heatmap(args: Namespace) -> None:
    from gpuret.evaluation.labels import labels_for
    from gpuret.report import plots

    loaded = _load(args)
    labels = labels_for(loaded, args.labels) if args.labels else None
    rows = plots.heat_map_rows(len(loaded)).tolist()
    distances = matrix(loaded.engine.among(rows))
    plots.heat_map(distances, labels and [labels[row] for row in rows], args.output, args.overwrite)


def remove(args: Namespace) -> None:
    log.info("%s: %d rows removed, %d left", args.index, *upkeep.remove(args.index, args.keys))


def merge(args: Namespace) -> None:
    log.info("%s: %d rows", args.output or args.index, upkeep.merge(args.index, args.others, args.output))


def compact(args: Namespace) -> None:
    log.info("%s: %d rows in %d shards", args.index, *upkeep.compact(args.index))


def relocate(args: Namespace) -> None:
    upkeep.relocate(args.index, args.source, args.folder)


def verify(args: Namespace) -> None:
    problems = upkeep.verify(args.index)
    for problem in problems:
        print(visible(problem))
    if problems:
        raise StoreError(f"{args.index} is damaged; the same gpuret index command redoes only what was lost")
    log.info("%s: every file is as it was written", args.index)


def export(args: Namespace) -> None:
    gpuret.export(args.index, args.output, args.overwrite)


def tune(args: Namespace) -> None:
    from gpuret.evaluation import tuning

    effort = {"generations": args.generations, "held_out": args.held_out, "workers": args.workers, **_patterns(args)}
    result = tuning.tune(args.sources, labels=args.labels, **effort, **_settings(args), **_resources(args))
    with output_file(args.output, text=True, overwrite=args.overwrite) as file:
        json.dump(result.as_dict(), file, indent=1)
    print_figures(f"{result.after.queries} held-out images", [("before", result.before), ("after", result.after)])
    if result.after.mean_average_precision < result.before.mean_average_precision:
        log.warning("tuning did not help on the held-out images; keep the defaults, or label more images")


def diagnose(args: Namespace) -> None:
    from gpuret.evaluation import diagnosis, diagnosis_plot
    from gpuret.report import plots

    found = diagnosis.diagnose(args.image, level=args.level, **_rules(args), **_resources(args))
    plots.save_figure(diagnosis_plot.draw(found), args.output, args.overwrite)
    rows = [
        (name, f"{fit.log_likelihood:.1f}", fit.parameters, f"{fit.aic:.1f}", f"{fit.bic:.1f}")
        for name, fit in found.copulas.items()
    ]
    print_table([("copula", "log-likelihood", "parameters", "AIC", "BIC"), *rows], "<>>>>")
    print(found.verdict())


def demo(args: Namespace) -> None:
    from gpuret.cli.demo import run_demo

    hits, scores, page, tasks_page = run_demo(Path(args.output), args.overwrite, **_resources(args))
    print_hits(hits)
    print()
    print_figures("source", [*scores.per_class.items(), (f"all {scores.queries} tiles", scores)])
    log.info("open %s to see the searches", page)
    log.info("open %s to see copies, places, classes, outliers and clusters", tasks_page)


def check(args: Namespace) -> None:
    result = gpuret.check(args.device)
    if args.output or args.format in (None, "table"):  # CSV and JSON have no place for these
        print_table(result.facts.items(), "<<")
        print(end="\n" if result.outcomes and not args.output else "")
    _deliver(args, result)
    if not result.passed:
        raise GpuretError(result.summary())
    log.info("%s", result.summary())


def info(args: Namespace) -> None:
    print_table(upkeep.describe_index(args.index) if args.index else _machine_facts(), "<<")


def _machine_facts() -> list[tuple[str, object]]:
    from gpuret.evaluation.check import versions

    facts: list[tuple[str, object]] = [*versions().items(), ("methods", ", ".join(method_names()))]
    facts.append(("cpu", f"{torch.get_num_threads()} threads, PyTorch kernels"))
    for number in range(torch.cuda.device_count()):
        try:
            device = resolve_device(f"cuda:{number}")
            card, kernels = torch.cuda.get_device_properties(device), kernel_name(device)
            facts.append((str(device), f"{card.name}, {size_text(card.total_memory)}, {kernels} kernels"))
        except GpuretError as error:
            facts.append((f"cuda:{number}", error))
    try:
        return [*facts, ("auto device", resolve_device("auto"))]
    except GpuretError as error:
        return [*facts, ("auto device", error)]
