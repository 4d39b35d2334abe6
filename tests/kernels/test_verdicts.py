"""Kernels go on trial before they are used, and `gpuret check` tries them afresh."""

import csv
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module

import numpy as np
import pytest
import torch

import gpuret
from gpuret import Index, kernels
from gpuret import functional as F
from gpuret.kernels import Twinned, products, verdicts
from gpuret.kernels import extraction_trials as extraction
from gpuret.kernels import search_trials as search
from gpuret.kernels.fallback import STRICT, Fallbacks, KernelFailure
from gpuret.kernels.trial import Inputs
from gpuret.kernels.vectors import exact_distances
from gpuret.kernels.verdicts import TRIALS, USUAL
from gpuret.kernels.weighted_l1 import weighted_l1
from gpuret.methods import WITHOUT_WEIGHTS
from gpuret.runtime.cards import capability
from gpuret.runtime.device import true_float32
from tests.broken_kernels import break_kernel
from tests.card import forget_cards
from tests.card import kernels as simulated_triton
from tests.card.tensors import tensors_in
from tests.conftest import HAS_GPU, needs_triton
from tests.kernels.twins import recorded_launches
from tests.kernels.twins.functional import models_of
from tests.pictures import assert_close, textures
from tests.vectors import random_vectors

pytestmark = needs_triton


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """Each test is a user's first job, with fall-backs allowed."""
    monkeypatch.setenv("GPURET_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(STRICT)
    forget_cards()
    yield tmp_path / "cache"
    forget_cards()


@pytest.fixture
def short_check(monkeypatch):
    """Limit `check` to the kernels of some operations, at the smallest scale."""

    def limit(*names):
        monkeypatch.setattr("gpuret.evaluation.check._SCALES", (1,))
        kept = [trial for trial in USUAL if trial.name in names]
        monkeypatch.setattr("gpuret.evaluation.check.USUAL", kept)

    return limit


def l1(device, dims=3):
    """A call of one kernel, whose right result is known."""
    x = torch.arange(2.0, device=device)[:, None].expand(-1, dims)
    return weighted_l1(x, x, x.new_ones(dims), False).tolist() == [[0, dims], [dims, 0]]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


# The trials


def test_every_operation_has_a_trial():
    modules = [import_module(f"gpuret.kernels.{one.name}") for one in pkgutil.iter_modules(kernels.__path__)]
    twinned = {value for module in modules for value in vars(module).values() if isinstance(value, Twinned)}
    assert twinned == {trial.operation for trial in TRIALS.values()}


UNUSUAL = [
    *(extraction.ScoringStep(margins, gaussian) for margins in (2, 6) for gaussian in (False, True)),
    *(extraction.LogLikelihood(2, gaussian=True), extraction.FirstFactor(2), extraction.JointMaps(1)),
    *(extraction.LogTriangle(1), extraction.QuadrantMoments(1), extraction.BinCounts(9, ridges=True)),
    *(search.MeanDensity(2, 1, True, False, True), search.MeanDensity(32, 33, False, True, True)),
    *(search.MeanDensity(6, 4096, False, False, True), search.MarginsKL(1, True), search.MarginsKL(144, False)),
    *(search.Geodesic(24, 1), search.Geodesic(1, 3), search.WeightedL1(1, True)),
    *(search.GroupMinima(dims, dims < 9, False, True, coarse) for dims in (1, 3, 65, 1024) for coarse in (True, False)),
    *(search.GroupMinima(dims, False, False, False, False) for dims in (1, 56)),
    *(search.GroupMembers(dims, False, dims < 9, True) for dims in (1, 3, 40_000)),
    *(search.ExactDistances(dims, True, True) for dims in (1, 1024)),
]
SCALED = [pytest.param(trial, 1, id=f"{trial.name} {trial.variant}") for trial in USUAL] + [
    pytest.param(trial, scale, id=f"{trial.name} {trial.variant} at {scale}", marks=pytest.mark.slow)
    for trials, scale in ((UNUSUAL, 1), (USUAL, 2))
    for trial in trials
]


@pytest.mark.parametrize(("trial", "scale"), SCALED)
def test_each_kernel_passes_its_trial_with_room_to_spare(trial, scale, triton_device, monkeypatch):
    """The room is for a GPU's own rounding, so a GPU itself needs none."""
    if not trial.suits(capability(triton_device)):
        pytest.skip("this card does not use the kernel")
    tolerance = trial.tolerance / (1 if HAS_GPU else 3)
    monkeypatch.setattr(type(trial), "tolerance", property(lambda _: tolerance), raising=False)
    with true_float32():
        assert trial.fault(trial.arguments(Inputs(triton_device, scale))) is None


@pytest.mark.parametrize("trial", USUAL, ids=lambda trial: f"{trial.name} {trial.variant}")
def test_a_trial_asks_for_its_own_variant_at_any_scale(trial):
    assert all(type(trial).of(*trial.arguments(Inputs(torch.device("cpu"), scale))) == trial for scale in (1, 2))


@pytest.mark.parametrize("trial", USUAL, ids=lambda trial: f"{trial.name} {trial.variant}")
def test_fresh_inputs_have_other_results(trial):
    """Or else a kernel that writes nothing could pass by what an earlier trial left in memory."""
    first, second = (trial.arguments(Inputs(torch.device("cpu"), seed=seed)) for seed in (1, 2))
    stale, right = (tensors_in(trial.operation(*arguments)) for arguments in (first, second))
    assert trial.disagreement(stale, right, second)


def compiled_for(operation, *arguments, **keywords):
    """What tells the compiled forms of a call's kernels apart, but for the alignment of their pointers."""
    with recorded_launches() as launches:
        SOUND_KERNEL(operation, *arguments, **keywords)
    forms = [(launch.kernel.__name__, *launch.binding()[1:]) for launch in launches]
    return [(name, [kind if kind[0] == "constexpr" else kind[0] for kind in kinds], how) for name, kinds, how in forms]


SOUND_KERNEL = Twinned.kernel


def variants_of(job, device, monkeypatch):
    """The variants that a job uses. Each must compile the very kernels that its trial does."""
    calls, allow = {}, verdicts.Verdicts.allow

    def noting(self, name, arguments, keywords):
        calls[TRIALS[name].of(*arguments, **keywords)] = arguments, keywords
        return allow(self, name, arguments, keywords)

    monkeypatch.setattr(verdicts.Verdicts, "allow", noting)
    job()
    for trial, (arguments, keywords) in calls.items():
        expected = compiled_for(trial.operation, *trial.arguments(Inputs(device)))
        assert expected and compiled_for(trial.operation, *arguments, **keywords) == expected, trial
    return set(calls)


def test_check_covers_what_the_default_methods_use(cuda, monkeypatch):
    def job():
        for method in WITHOUT_WEIGHTS:
            index = Index.build(textures(2, 2), method, device=cuda)
            index.pairwise()
            index.knn(1, shortlist=2 if "copula" in method else None)
        Index.from_vectors(random_vectors(1500, 64), device=cuda).knn(1)

    used = variants_of(job, cuda, monkeypatch)
    assert used <= set(USUAL) and {trial.name for trial in used} >= set(TRIALS) - {"exact_distances"}


def test_other_options_get_trials_of_their_own(cuda, monkeypatch):
    def job():
        methods = gpuret.Copula(samples=45, estimator="random", levels=(1, 2)), gpuret.MGGD(), gpuret.Signature(dims=5)
        for method in methods:
            Index.build(textures(2, 2), method, gray=True, device=cuda).knn(1)
        Index.from_vectors(1e9 + random_vectors(1500, 70).double(), device=cuda).search(random_vectors(1, 70))

    assert len(variants_of(job, cuda, monkeypatch) - set(USUAL)) > 10


@pytest.mark.parametrize("trial", list({trial.name: trial for trial in USUAL[::-1]}.values()), ids=lambda t: t.name)
@pytest.mark.slow
def test_a_trial_sees_wrong_numbers_from_each_triton_kernel(trial, simulated, monkeypatch):
    """Each launch in turn stores numbers that are off by 2%, or by 1 if they are whole."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def spoil(method, position):
        sound = getattr(InterpreterBuilder, method)

        def store(builder, *arguments):
            arguments, value = list(arguments), arguments[position]
            if len(card.launches) == victim:
                wrong = value.data * 1.02 if value.data.dtype.kind == "f" else value.data + 1
                arguments[position] = TensorHandle(wrong.astype(value.data.dtype), value.dtype)
            return sound(builder, *arguments)

        monkeypatch.setattr(InterpreterBuilder, method, store)

    spoil("create_masked_store", 1), spoil("create_atomic_rmw", 2)
    with simulated(interpret=True) as card, true_float32():
        arguments = trial.arguments(Inputs(torch.device("cuda", 0)))
        launches = len(compiled_for(trial.operation, *arguments))
        # The first factor is a correlation, which no common scale of the sums before it changes.
        for victim in range(launches if trial.name == "first_factor" else 1, launches + 1):  # noqa: B007
            card.launches.clear()
            assert "its " in trial.fault(arguments)


@pytest.mark.parametrize("name", ["log_magnitudes", "scoring_step", "group_minima"])
@pytest.mark.slow
def test_a_trial_sees_plain_tf32(name, simulated, monkeypatch):
    sound = simulated_triton._tensor_core_product

    def one_product(builder, a, b, total, precision, limit):
        return sound(builder, a, b, total, type(precision).TF32, limit)

    monkeypatch.setattr(simulated_triton, "_tensor_core_product", one_product)
    trial = [trial for trial in USUAL if trial.name == name][-1]
    with simulated(interpret=True), true_float32():
        assert "off by" in trial.fault(trial.arguments(Inputs(torch.device("cuda", 0))))


def test_a_bound_that_is_slightly_too_high_fails(monkeypatch):
    trial = next(trial for trial in USUAL if trial.name == "group_minima" and trial.coarse)
    twin = trial.operation.__wrapped__
    monkeypatch.setitem(vars(trial.operation), "kernel", lambda *arguments: twin(*arguments) + 1e-4)
    assert "above the true distances" in trial.fault(trial.arguments(Inputs(torch.device("cpu"))))


@pytest.mark.parametrize("spoil", [lambda x: x * torch.nan, lambda x: x[1:], lambda x: x.double(), lambda x: x / 0])
def test_results_of_another_kind_fail(spoil, monkeypatch):
    trial = next(trial for trial in USUAL if trial.name == "weighted_l1")
    monkeypatch.setitem(vars(weighted_l1), "kernel", lambda *arguments: spoil(weighted_l1.__wrapped__(*arguments)))
    assert "its results" in trial.fault(trial.arguments(Inputs(torch.device("cpu"))))


def test_a_kernel_that_writes_nothing_cannot_pass_by_a_result_left_in_memory(cuda, monkeypatch):
    twin, left = weighted_l1.__wrapped__, {}

    def leaving(a, b, *rest):
        left[len(a), len(b)] = twin(a, b, *rest)
        return left[len(a), len(b)]

    def idle(a, b, *_):
        return left.get((len(a), len(b)), a.new_zeros(len(a), len(b)))

    monkeypatch.setitem(vars(weighted_l1), "__wrapped__", leaving)
    monkeypatch.setitem(vars(weighted_l1), "kernel", idle)
    monkeypatch.setattr("gpuret.evaluation.check._SCALES", (1,))
    monkeypatch.setattr("gpuret.evaluation.check.USUAL", [search.WeightedL1(3, False)])
    assert [gpuret.check(cuda).passed for _ in range(2)] == [False, False]


# A broken kernel


def distances_by(method):
    pictures = textures(2, 2, height=32, width=40)
    pictures[1, :20] = 0  # its copula needs the thorough rounds
    return lambda device: Index.build(pictures, method, device=device).pairwise()


JOBS = {
    "log_magnitudes fit_weibull margins_kl_matrix": distances_by("weibull"),
    "score_table first_factor scoring_step log_likelihood mean_density": distances_by("copula"),
    "log_colours joint_maps quadrant_moments detail_means log_triangle": distances_by("signature"),
    "bin_counts weighted_l1": distances_by("gwc"),
    "geodesic_matrix": distances_by("mggd"),
    "group_minima group_members": lambda d: Index.from_vectors(random_vectors(1500, 8), device=d).knn(2).indices,
    "exact_distances": lambda device: exact_distances(*random_vectors(10, 8).to(device).chunk(2)),
}


@cache
def on_cpu(job):
    return job("cpu")


@pytest.mark.parametrize("how", ["raises", "is wrong"])
@pytest.mark.parametrize("name", TRIALS)
def test_a_broken_kernel_changes_no_result_and_is_named_once(name, how, cuda, cli, short_check, monkeypatch, caplog):
    job, calls = next(JOBS[names] for names in JOBS if name in names.split()), break_kernel(monkeypatch, name, how)
    assert_close(job(cuda), on_cpu(job), 5e-3)
    (said,) = warnings_in(caplog)
    assert len(calls) == 1 and f"the kernel {name} on {cuda} is not used" in said and "\n" not in said

    monkeypatch.setenv(STRICT, "1")  # as in all other tests, where the warning being used up must hide nothing
    with pytest.raises(KernelFailure, match=name):
        job(cuda)

    short_check(*TRIALS if name == "weighted_l1" else [name])
    printed = cli("check", "--device", cuda, status=1)
    assert {line.split()[0] for line in printed.out.splitlines() if " failed " in line} == {name}
    assert printed.err == f"gpuret: 1 kernel failed, and jobs use PyTorch instead: {name}.\n"


def test_a_kernel_that_fails_in_one_variant_is_used_in_none(cuda, monkeypatch):
    is_broken = []
    calls = break_kernel(monkeypatch, "weighted_l1", "is wrong", lambda: is_broken)
    assert l1(cuda, 3) and len(calls) == 2  # its trial, and the call
    is_broken.append(True)
    assert l1(cuda, 4) and l1(cuda, 3) and l1(cuda, 5) and len(calls) == 3


def test_a_kernel_that_raises_after_its_trial_is_dropped_for_this_process_only(cuda, monkeypatch, caplog):
    calls = break_kernel(monkeypatch, "weighted_l1", "raises", lambda: len(calls) == 2)
    assert l1(cuda) and l1(cuda) and len(calls) == 2
    assert len(warnings_in(caplog)) == 1 and "the assembler fell over" in caplog.text
    forget_cards()
    assert l1(cuda) and len(calls) == 3 and len(warnings_in(caplog)) == 1


def test_a_full_disk_in_a_trial_is_no_verdict(cuda, monkeypatch, caplog):
    calls = break_kernel(monkeypatch, "weighted_l1", OSError(28, "No space left on device"), lambda: len(calls) == 1)
    assert l1(cuda) and l1(cuda) and len(calls) == len(warnings_in(caplog)) == 1
    forget_cards()
    assert l1(cuda) and len(calls) == 3


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")])
def test_running_out_of_memory_in_a_trial_is_no_verdict(error, cuda, monkeypatch, caplog):
    calls = break_kernel(monkeypatch, "weighted_l1", error, lambda: len(calls) == 1)
    with pytest.raises(torch.OutOfMemoryError):
        l1(cuda)
    assert l1(cuda) and len(calls) == 3 and not warnings_in(caplog)


def test_a_kernel_that_wrecks_the_card_ends_one_job_and_not_the_next(cuda, folder, cli, tmp_path, monkeypatch):
    wreck = torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nCompile with TORCH_USE...")
    calls = break_kernel(monkeypatch, "fit_weibull", wreck)

    def probe(device):
        if calls:
            raise wreck

    command = "index", folder, "--method", "weibull", "--device", cuda, "-o", tmp_path / "i"
    with monkeypatch.context() as wrecked:
        wrecked.setattr("gpuret.kernels.fused.launch.probe", probe)
        assert "the GPU failed (CUDA error: an illegal memory access" in cli(*command, status=1).err.splitlines()[-1]
    forget_cards()
    assert "12 rows" in cli(*command).err and len(calls) == 1


@pytest.mark.parametrize("has_worked", [False, True])
def test_a_broken_triton_is_said_once_and_not_remembered(has_worked, cuda, cli, monkeypatch, caplog):
    def no_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    assert not has_worked or l1(cuda)
    forget_cards()
    with monkeypatch.context() as broken:
        broken.setattr("triton.runtime.jit.JITFunction.run", no_compiler)
        job = distances_by("gwc")
        assert_close(job(cuda), job("cpu"))
        (said,) = warnings_in(caplog)
        assert f"Triton on {cuda} is not used" in said and kernels.kernel_name(cuda) == "PyTorch"
        assert "Failed to find C compiler" in cli("check", "--device", cuda, status=1).err
    forget_cards()
    monkeypatch.setenv(STRICT, "1")
    assert_close(job(cuda), job("cpu"))


def test_threads_share_one_trial_and_one_warning(cuda, monkeypatch, caplog):
    calls = break_kernel(monkeypatch, "weighted_l1", "is wrong")
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(l1, [cuda] * 12))
    assert len(calls) == len(warnings_in(caplog)) == 1


def test_the_callers_modes_do_not_sway_a_verdict(cuda, monkeypatch):
    monkeypatch.setenv(STRICT, "1")
    x = torch.ones(2, 3, device=cuda)

    def ask(scale):
        assert weighted_l1.is_fused(x, x, x[0], False)
        return scale.sum()

    with torch.autocast("cpu"), torch.device("meta"):
        assert torch.func.grad(ask)(torch.ones(1, device="cpu")) == 1


# Remembering


def test_a_remembered_verdict_costs_no_launch(simulated):
    with simulated() as card:
        assert l1("cuda:0") and card.launches == ["_mark", "weighted_l1_kernel", "weighted_l1_kernel"]
    with simulated() as card:
        assert kernels.kernel_name(torch.device("cuda", 0)) == "Triton" and not card.launches
        assert l1("cuda:0") and card.launches == ["weighted_l1_kernel"]


def test_a_failure_is_remembered_until_check_passes(cuda, short_check, monkeypatch, caplog):
    with monkeypatch.context() as broken:
        calls = break_kernel(broken, "weighted_l1", "is wrong")
        assert l1(cuda)
        forget_cards()
        assert l1(cuda) and len(calls) == 1 and len(warnings_in(caplog)) == 2
    short_check("weighted_l1")
    result = gpuret.check(cuda)
    assert result.passed and "dims=3" in [one.variant for one in result.outcomes]
    monkeypatch.setenv(STRICT, "1")
    assert l1(cuda)
    forget_cards()
    assert l1(cuda)


def test_check_overrules_a_remembered_pass(cuda, short_check, monkeypatch):
    assert l1(cuda)
    calls = break_kernel(monkeypatch, "weighted_l1", "is wrong")
    short_check("weighted_l1")
    assert not gpuret.check(cuda).passed
    calls.clear()
    assert l1(cuda)
    forget_cards()
    assert l1(cuda) and not calls


@pytest.mark.parametrize("change", ["card", "driver", "capability", "gpuret", "torch", "triton", "source", "assembler"])
def test_a_verdict_holds_for_one_card_driver_and_set_of_versions(change, simulated, monkeypatch, tmp_path):
    with simulated():
        assert l1("cuda:0")
    if change in ("gpuret", "torch"):
        monkeypatch.setattr(f"{change}.__version__", "9.9")
    elif change == "triton":
        monkeypatch.setattr("gpuret.runtime.cards.package_version", lambda _: "9.9")
    elif change == "source":
        monkeypatch.setattr(verdicts, "__file__", str(tmp_path / "verdicts.py"))
    elif change == "assembler":
        monkeypatch.setenv("TRITON_PTXAS_PATH", "elsewhere")
    with simulated(**{"driver": {"driver": "2.0"}, "capability": {"capability": (8, 0)}}.get(change, {})) as card:
        assert l1("cuda:1" if change == "card" else "cuda:0") and card.launches.count("weighted_l1_kernel") == 2


@pytest.mark.parametrize("trouble", ["a file in the way", "no home"])
def test_a_cache_that_cannot_be_written_is_no_error(trouble, cuda, cache_folder, short_check, monkeypatch, caplog):
    monkeypatch.chdir(cache_folder.parent)
    cache_folder.touch()
    if trouble == "no home":
        monkeypatch.delenv("GPURET_CACHE"), monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        monkeypatch.setattr("os.path.expanduser", lambda path: path)
    calls = break_kernel(monkeypatch, "weighted_l1", "is wrong", lambda: False)
    assert l1(cuda) and l1(cuda) and len(calls) == 3
    short_check("weighted_l1")
    assert gpuret.check(cuda).passed and not warnings_in(caplog)
    assert list(cache_folder.parent.iterdir()) == [cache_folder]


@pytest.mark.parametrize("junk", [b'[{"type":"WeightedL1","dims":', b"\xff\x00", b'[{"type":"Gone"},null]', b"[1]"])
def test_a_damaged_line_spoils_no_other_verdict(junk, cuda, cache_folder, monkeypatch):
    assert l1(cuda, 3)
    (path,) = cache_folder.iterdir()
    path.write_bytes(path.read_bytes() + b"\n" + junk)
    assert l1(cuda, 4)
    forget_cards()
    calls = break_kernel(monkeypatch, "weighted_l1", "is wrong", lambda: False)
    assert l1(cuda, 3) and l1(cuda, 4) and len(calls) == 2


# Kernels that are not meant for a case


@pytest.mark.parametrize(("kind", "expected"), [((7, 5), {"_mark", "members_kernel"}), ((6, 1), set())])
def test_older_cards_use_the_twins_without_a_warning(kind, expected, simulated, short_check, monkeypatch):
    monkeypatch.setenv(STRICT, "1")
    short_check("group_minima", "group_members")
    job = JOBS["group_minima group_members"]
    with simulated(capability=kind, architectures=["sm_60", "sm_75"]) as card:
        assert torch.equal(job("cuda").cpu(), job("cpu")) and set(card.launches) == expected
        result = gpuret.check()
    assert result.passed and {one.verdict for one in result.outcomes if one.kernel == "group_minima"} == {"unused"}


def test_a_fit_of_many_margins_takes_its_steps_in_pytorch(simulated, monkeypatch):
    monkeypatch.setenv(STRICT, "1")
    x = F.sample_copula(models_of(19, "cpu")[0, 0], 200, seed=0)
    with simulated() as card:
        assert_close(F.fit_copula(x.cuda()).correlation, F.fit_copula(x).correlation)
        assert "step_kernel" not in card.launches
        F.fit_copula(x[:18].cuda())
        assert "step_kernel" in card.launches


# The command


def test_check_prints_all_that_a_bug_report_needs(cuda, cli, monkeypatch):
    monkeypatch.setattr("gpuret.evaluation.check._SCALES", (1, 2))
    printed = cli("check", "--device", cuda)
    facts, table = printed.out.split("\n\n")
    for fact in (torch.cuda.get_device_name(cuda), torch.__version__, "driver", "triton", gpuret.__version__):
        assert fact in facts
    rows = [line.split() for line in table.splitlines()[1:]]
    assert [row[0] for row in rows] == [trial.name for trial in USUAL]
    assert all(row[-4] == "passed" and min(map(float, row[-3:-1])) > 0 for row in rows if row[-1] != "unused")
    assert f"kernels passed on {cuda}, and none failed" in printed.err


def test_check_sees_a_kernel_that_is_wrong_only_for_larger_inputs(cuda, short_check, monkeypatch):
    short_check("exact_distances")
    monkeypatch.setattr("gpuret.evaluation.check._SCALES", (1, 2))
    monkeypatch.setattr("gpuret.evaluation.check._LONG_ENOUGH", np.inf)
    twin = exact_distances.__wrapped__
    monkeypatch.setitem(vars(exact_distances), "kernel", lambda x, y: twin(x, y) + (len(x) > 50))
    assert not gpuret.check(cuda).passed


def test_check_reports_what_it_found_before_the_card_gave_out(cuda, cli, short_check, monkeypatch):
    short_check("fit_weibull", "weighted_l1")
    break_kernel(monkeypatch, "weighted_l1", torch.OutOfMemoryError("CUDA out of memory"))
    printed = cli("check", "--device", cuda, status=1)
    assert "passed" in printed.out and "driver" in printed.out and "stopped at weighted_l1" in printed.err


def test_check_saves_as_other_results_do(tmp_path):
    result = gpuret.check("cpu")
    for _ in range(2):
        result.save(tmp_path / "check.csv"), result.save(tmp_path / "check.json"), result.save_html(tmp_path / "c.html")
    with open(tmp_path / "check.csv") as file:
        assert [row["kernel"] for row in csv.DictReader(file)] == ["product", "positive_product"]
    assert result.passed and torch.__version__ in (tmp_path / "c.html").read_text()


@pytest.mark.parametrize("how", ["is gone", "is wrong"])
def test_onednn_is_tried_before_it_is_used(how, cli, monkeypatch, caplog):
    if not products.USUAL[0].suits(0):
        pytest.skip("oneDNN is not used on this CPU")

    def broken(x, y, *_):
        return torch.ops.mkldnn.no_such_operator() if how == "is gone" else (x.bfloat16() @ y.bfloat16().T).to(x.dtype)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", broken)
    monkeypatch.setattr(products, "_verdict", cache(products._verdict.__wrapped__))
    monkeypatch.setattr(products, "_fallbacks", Fallbacks())
    x, y = random_vectors(300, 256), random_vectors(400, 256, 1)
    for _ in range(2):
        assert_close(products.product(x, y), x.double() @ y.double().T, 1e-4)
    assert len(warnings_in(caplog)) == 1 and not products.has_quick_bfloat16()
    assert "failed" in cli("check", "--device", "cpu", status=1).out
