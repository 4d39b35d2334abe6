"""One function a command: arguments in, a call to the library, printing out."""

import json
import os
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import torch

import gpuret
from gpuret.cli.printing import print_figures, print_hits, print_result, print_table, visible
from gpuret.index import Index
from gpuret.ingest.rules import Rules
from gpuret.jobs import upkeep
from gpuret.jobs.indexing import Summary, index_into
from gpuret.kernels import kernel_name
from gpuret.kernels.fallback import STRICT, KernelFailure
from gpuret.methods import WITHOUT_WEIGHTS, make_method, method_names
from gpuret.report.outputs import check_output, check_outside_indexes, output_file
from gpuret.report.result import TableResult, table_format
from gpuret.runtime.device import resolve_device
from gpuret.runtime.errors import GpuretError, StoreError, require
from gpuret.runtime.files import check_writable
from gpuret.runtime.progress import log, size_text
from gpuret.runtime.ranks import launched_team
from gpuret.search.matrix import matrix
from gpuret.store.folder import Folder

AnyResult = TypeVar("AnyResult", bound=TableResult)


def dispatch(args: Namespace) -> None:
    """Run the function of this module that has the command's name."""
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
            tuned = json.loads(Path(path).read_bytes())
            values = {"method": tuned["method"], **tuned["options"]}
        except (ValueError, KeyError, TypeError) as error:
            raise GpuretError(f"{path} is not a file from gpuret tune ({error!r})") from None
        require(args.method in (None, values["method"]), f"{path} is for --method {values['method']}")
    for name, _ in args.set:
        require(name not in vars(args) and name != "team", f"{name} is not an option of the method; see --help")
    given = {"method": args.method, **_rules(args)}
    return values | dict(args.set) | {name: value for name, value in given.items() if value is not None}


def _request(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("k", "radius", "shortlist", "rerank")}


def _reading(args: Namespace) -> dict[str, Any]:
    return {"value_range": args.value_range, "workers": args.workers}


def _load_two(args: Namespace) -> tuple[Index, Index]:
    """The index of the rows and that of the columns, which is the same one unless another is named."""
    rows = _load(args)
    is_other = args.other and os.path.realpath(args.other) != os.path.realpath(args.index)
    return rows, Index.load(args.other, rows.device, args.memory) if is_other else rows


def index(args: Namespace) -> None:
    began = time.monotonic()
    with launched_team() as team:
        options = {"strict": args.strict, "prune": args.prune, "workers": args.workers}
        if done := index_into(args.output, args.sources, team=team, **options, **_settings(args), **_resources(args)):
            log.info("%s: %s; %.1f s", args.output, _summary_text(done, args), time.monotonic() - began)


def _summary_text(done: Summary, args: Namespace) -> str:
    text = f"{done.rows:,} rows; {done.indexed:,} files indexed, {done.unchanged:,} unchanged"
    text += f", {len(done.skipped):,} skipped"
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
    done = gpuret.import_vectors(args.output, args.file, args.keys, args.distance, array=args.array)
    counts = (f"{count:,}" for count in (done.rows, done.indexed, done.unchanged))
    log.info("%s: %s rows; %s vectors imported, %s unchanged", args.output, *counts)


def search(args: Namespace) -> None:
    require(bool(args.queries) != bool(args.key), "give either pictures to search for, or --key")
    require(not (args.key and args.box), "--box takes part of a picture, so it cannot be used with --key")
    if args.html:
        check_output(args.html, args.queries)
    loaded = _load(args)
    if args.key:
        hits = loaded.search_keys(args.key, **_request(args))
    else:
        hits = loaded.search(args.queries, box=args.box, **_reading(args), **_request(args))
    if args.html:
        hits.save_html(args.html)
    print_hits(hits, args.format)


def pairwise(args: Namespace) -> None:
    with launched_team() as team:
        rows, columns = _load_two(args)
        rows.write_pairwise(args.output, columns, team=team)
        keys = Path(args.output).with_suffix(".keys.json")
        log.info("%s: %s x %s distances, with their keys in %s", args.output, len(rows), len(columns), keys)


def knn(args: Namespace) -> None:
    with launched_team() as team:
        rows, columns = _load_two(args)
        if (hits := rows.write_knn(args.output, other=columns, **_request(args), team=team)) is not None:
            log.info("%s: %s neighbours of %s rows", args.output, f"{hits.indices.numel():,}", f"{len(hits):,}")
            for name, quantiles in hits.quantiles().items():
                listed = ", ".join(f"{share:.0%} {value:.3g}" for share, value in quantiles.items())
                log.info("distance quantiles, %s neighbours: %s", name, listed)


def _run_task(args: Namespace, task: Callable[[], AnyResult], inputs: Sequence[str] = ()) -> AnyResult:
    """Check the outputs, do the work, and write or print its result."""
    if args.output:
        kind = table_format(args.output)
        require(args.format in (None, kind), f"--format {args.format} does not fit {args.output}; leave it out")
    outputs = [path for path in (args.output, args.html) if path]
    _check_distinct(outputs)
    for path in outputs:
        check_output(path, inputs)
    result = task()
    if args.output:
        result.save(args.output)
    if args.html:
        result.save_html(args.html)
    if not args.output:
        print_result(result, args.format or "table")
    log.info("%s", result.summary())
    return result


def _check_distinct(paths: Sequence[str]) -> None:
    require(len(set(map(os.path.realpath, paths))) == len(paths), "two outputs are one file; give each its own name")


def duplicates(args: Namespace) -> None:
    inputs = [*args.sources, *(args.against or ())]
    if args.drop_list:  # whether a list that is there already may stay is known only after the work
        _check_distinct([path for path in (args.drop_list, args.output, args.html) if path])
        check_writable(Path(args.drop_list))
        check_outside_indexes(args.drop_list)
    how = {"strict": args.strict, "bands": args.bands, **_reading(args)}
    how |= {} if args.max_pixels is None else {"max_pixels": args.max_pixels}
    result = _run_task(args, lambda: gpuret.duplicates(args.sources, args.against, **how, **_resources(args)), inputs)
    if args.drop_list:
        result.save_drop_list(args.drop_list)


def locate(args: Namespace) -> None:
    _run_task(args, lambda: gpuret.locate(_load(args), args.queries, args.box, args.k, **_reading(args)), args.queries)


def classify(args: Namespace) -> None:
    how = {"queries": args.queries or None, "unknown": not args.no_unknown, **_reading(args)}
    _run_task(args, lambda: gpuret.classify(_load(args), args.labels, **how), [*args.queries, args.labels])


def outliers(args: Namespace) -> None:
    how = {"queries": args.queries or None, "k": args.k, **_reading(args)}
    _run_task(args, lambda: gpuret.outliers(_load(args), **how), args.queries)


def cluster(args: Namespace) -> None:
    _run_task(args, lambda: gpuret.cluster(_load(args), args.n, resolution=args.resolution, seed=args.seed))


def evaluate(args: Namespace) -> None:
    from gpuret.evaluation import metrics

    if args.plot:
        from gpuret.report import plots

        plots.plot_format(args.plot)
    scores = metrics.evaluate(
        _load(args), args.labels, leave_out=args.leave_out, queries=args.queries, rerank=args.rerank
    )
    if args.plot:
        rates = {name: figures.retrieval_rate for name, figures in scores.per_class.items()}
        plots.save_figure(plots.score_plot(scores.rate_at_k, rates), args.plot)
    if args.format == "json":
        print(json.dumps(scores.as_dict(), indent=1))
    else:
        print_figures("class", [*scores.per_class.items(), (f"all {scores.queries} queries", scores)])


def compare(args: Namespace) -> None:
    names = [name.strip() for name in args.methods.split(",") if name.strip()] if args.methods else WITHOUT_WEIGHTS
    options: dict[str, dict[str, Any]] = {name.replace("-", "_"): {} for name in names}
    for setting, value in args.set:
        name, _, option = setting.rpartition(".")
        require(name in options, f"--set {setting} must start with one of the methods compared, as in signature.dims")
        options[name][option] = value
    methods = [make_method(name, options[name.replace("-", "_")]) for name in names]
    if args.plot:
        from gpuret.report.plots import plot_format

        plot_format(args.plot)
        check_output(args.plot, args.sources)
        _check_distinct([path for path in (args.plot, args.output, args.html) if path])
    how = {"leave_out": args.leave_out, "strict": args.strict, "workers": args.workers, **_rules(args)}
    how |= {} if args.queries is None else {"queries": args.queries}
    inputs = [*args.sources, args.labels]
    result = _run_task(
        args, lambda: gpuret.compare(args.sources, args.labels, methods, **how, **_resources(args)), inputs
    )
    if args.plot:
        result.plot(args.plot)


def heatmap(args: Namespace) -> None:
    from gpuret.evaluation.labels import labels_for
    from gpuret.report import plots

    plots.plot_format(args.output)
    loaded = _load(args)
    labels = labels_for(loaded, args.labels) if args.labels else None
    rows = plots.heat_map_rows(len(loaded)).tolist()
    plots.heat_map(matrix(loaded.engine.among(rows)), labels and [labels[row] for row in rows], args.output)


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
    gpuret.export(args.index, args.output)


def tune(args: Namespace) -> None:
    from gpuret.evaluation import tuning

    check_output(args.output)
    effort = {"generations": args.generations, "held_out": args.held_out, "workers": args.workers}
    result = tuning.tune(args.sources, labels=args.labels, **effort, **_settings(args), **_resources(args))
    with output_file(args.output, text=True) as file:
        json.dump(result.as_dict(), file, indent=1)
    print_figures(f"{result.after.queries} held-out images", [("before", result.before), ("after", result.after)])
    if result.after.mean_average_precision < result.before.mean_average_precision:
        log.warning("tuning did not help on the held-out images; keep the defaults, or label more images")


def diagnose(args: Namespace) -> None:
    from gpuret.evaluation import diagnosis, diagnosis_plot
    from gpuret.report import plots

    plots.plot_format(args.output)
    found = diagnosis.diagnose(args.image, level=args.level, **_rules(args), **_resources(args))
    plots.save_figure(diagnosis_plot.draw(found), args.output)
    rows = [
        (name, f"{fit.log_likelihood:.1f}", fit.parameters, f"{fit.aic:.1f}", f"{fit.bic:.1f}")
        for name, fit in found.copulas.items()
    ]
    print_table([("copula", "log-likelihood", "parameters", "AIC", "BIC"), *rows], "<>>>>")
    print(found.verdict())


def demo(args: Namespace) -> None:
    from gpuret.cli.demo import run_demo

    hits, scores, page, tasks_page = run_demo(Path(args.output), **_resources(args))
    print_hits(hits)
    print()
    print_figures("source", [*scores.per_class.items(), (f"all {scores.queries} tiles", scores)])
    log.info("open %s to see the searches", page)
    log.info("open %s to see copies, places, classes, outliers and clusters", tasks_page)


def check(args: Namespace) -> None:
    result = gpuret.check(args.device)
    print_table(result.facts.items(), "<<")
    if result.outcomes:
        print()
        print_result(result)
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
