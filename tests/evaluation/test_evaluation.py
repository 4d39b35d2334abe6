import json
import os

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import average_precision_score

import gpuret
from gpuret import Index
from gpuret.evaluation import tuning
from gpuret.evaluation.diagnosis import chi_plot
from tests.pictures import assert_close, texture, textures, write_folder


def test_a_ranking_worked_by_hand():
    position = np.array([0, 1, 2.4, 3, 10])
    matrix, labels = abs(position[:, None] - position), ["a", "b", "a", "b", "b"]
    scores = gpuret.evaluate(matrix, labels)  # ranks of the class: 1 3, 1 4 5, 1 4, 1 3 5, 1 2 4
    assert scores.retrieval_rate == pytest.approx(100 * np.mean([1 / 2, 1 / 3, 1 / 2, 2 / 3, 2 / 3]))
    assert scores.mean_rank == pytest.approx(np.mean([2, 10 / 3, 2.5, 3, 7 / 3]))
    assert scores.per_class["a"].mean_rank == 2.25 and scores.precision_at_10 == pytest.approx(52)
    assert scores.rate_at_k[0] == pytest.approx(40) and scores.rate_at_k[-1] == pytest.approx(100)
    assert gpuret.evaluate(matrix, labels, leave_out=True).per_class["a"].mean_rank == 2.5


def test_average_precision_equals_scikit_learn():
    random = np.random.default_rng(0)
    matrix, labels = random.random((40, 40)), random.integers(4, size=40)
    expected = np.mean([average_precision_score(labels == label, -row) for label, row in zip(labels, matrix)])
    assert gpuret.evaluate(torch.tensor(matrix), labels).mean_average_precision == pytest.approx(100 * expected)


def test_streaming_equals_the_whole_matrix(device):
    index, labels = (Index.build(textures(5, 10), "wc", tile=32, memory="1M", device=device), np.arange(200) // 40)
    for options in ({}, {"queries": 30}, {"leave_out": True}):
        streamed, whole = (gpuret.evaluate(source, labels, **options) for source in (index, index.pairwise()))
        assert streamed.mean_rank == pytest.approx(whole.mean_rank, rel=1e-3) and streamed.queries == options.get(
            "queries", 200
        )


ROWS = [
    (f"pictures/kind{kind}/{seed}.png", ["oak", "pine, red", "élm"][kind]) for kind in range(3) for seed in range(4)
]


def sheet(header="path,label\n", line='{0},"{1}"\n', rows=ROWS):
    return header + "".join(line.format(*row) for row in rows)


SHEETS = {
    "clean": sheet(),
    "no header": sheet(""),
    "bom, crlf": "\ufeff" + sheet().replace("\n", "\r\n"),
    "old mac": sheet().replace("\n", "\r"),
    "semicolons": sheet("Path;LABEL\n", "{0};{1}\n"),
    "separator line": sheet("sep=;\nFile name;Class\n", "{0};{1}\n"),
    "tabs": sheet("file\tcategory\n", "{0}\t{1}\n"),
    "title, blank rows": sheet("Wood samples, 2024,\n,,\n\npath,label,\n", '{0},"{1}",\n,,\n\n'),
    "spaces": sheet(" path , label\n", ' {0}\xa0, "{1} "\n'),
    "other columns": sheet("id,Label,notes,Image\n", '7,"{1}",fine,{0}\n'),
    "backslashes": sheet().replace("/", "\\"),
    "dots, repeats": sheet(line='./{0},"{1}"\n', rows=ROWS[::-1] + ROWS[:2]),
}


@pytest.mark.parametrize("form", SHEETS)
def test_lists_as_spreadsheets_save_them(form, folder, tmp_path):
    (tmp_path / "list.csv").write_bytes(SHEETS[form].encode())
    index = Index.build(tmp_path / "list.csv", "weibull")
    assert index.keys == [key for key, _ in ROWS] and not index.skipped
    assert gpuret.labels_for(index, tmp_path / "list.csv") == [label for _, label in ROWS]


def test_a_text_list_may_hold_commas_and_missing_files(folder, tmp_path):
    (folder / "kind0" / "0.png").rename(folder / "kind0" / "a, é.png")
    (tmp_path / "list.txt").write_text(
        f"pictures/kind0/gone.png\npictures/kind0/a, e\u0301.png\n\n{folder}/kind1/0.png"
    )
    index = Index.build(tmp_path / "list.txt", "weibull")
    assert index.keys == ["pictures/kind0/a, é.png", "pictures/kind1/0.png"] and len(index.skipped) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (sheet().encode("utf-16"), "UTF-8"),
        (sheet().encode("latin-1"), "UTF-8"),
        (sheet(rows=ROWS[1:]).encode(), "no label for 1 of 12"),
        (sheet(rows=[*ROWS, (ROWS[0][0], "ash")]).encode(), "line 14.*both 'oak' and 'ash'"),
        (sheet(rows=[(ROWS[0][0], "Oak"), *ROWS[1:]]).encode(), "'Oak' and 'oak'"),
        (sheet(line="{0},{1}\n").encode(), "line 6 has more cells"),
        (sheet("path,x,y\n", "{0},1,2\n").encode(), "head the one to use 'label'"),
        (b"0.png,oak", "several pictures"),
        (b"a,b\nc,d", "names none"),
        (b"x" * 100_000, "line of over"),
    ],
    ids=range(10),
)
def test_ambiguous_labels_name_the_cause(content, message, folder, tmp_path):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(gpuret.GpuretError, match=message):
        gpuret.labels_for(Index.build(folder, "weibull"), tmp_path / "labels.csv")


def test_an_oversized_list_is_refused_unread(tmp_path):
    (tmp_path / "list.txt").touch()
    os.truncate(tmp_path / "list.txt", 1 << 36)
    with pytest.raises(gpuret.GpuretError, match="limit of 1 GiB"):
        Index.build(tmp_path / "list.txt")


@pytest.mark.parametrize("kind", [gpuret.GWC, gpuret.EWC, gpuret.WC])
def test_histograms_give_the_methods_own_distances(kind, device):
    edges = np.array([[8, 14, 20, 27], [5, 9, 21, 22], [1, 12, 19, 42]])
    method, pictures = kind(thresholds=np.take(tuning.EDGES, edges).ravel()), textures()[..., 0]
    below = tuning._Histograms(method).extract(torch.tensor(pictures, device=device)[:, None, None].float())["below"]
    distances = tuning._Sample(method, below, [0] * 12).distances(edges, np.array(method.weights))
    assert_close(distances, Index.build(pictures, method, device=device).pairwise(), 2e-3)


def test_tuning_mends_bad_thresholds_and_feeds_index(cli, tmp_path):
    folder, output = write_folder(tmp_path / "p", 5, 9), tmp_path / "t.json"
    printed = cli(
        "tune",
        folder,
        "--method",
        "ewc",
        "--labels",
        "folder",
        "--set",
        "thresholds=30,40,50,70",
        "--generations",
        15,
        "-o",
        output,
    )
    tuned = json.loads(output.read_text())
    before, after = (tuned["report"][f"held_out_{when}"] for when in ("before", "after"))
    assert "15 held-out" in printed.out and after["retrieval_rate"] > before["retrieval_rate"] + 5
    cli("index", folder, "--params", output, "-o", tmp_path / "i")
    assert Index.load(tmp_path / "i").method == gpuret.EWC(**tuned["options"])


def test_chi_plots_tell_independence_from_dependence():
    x, y = np.random.default_rng(0).random((2, 800))
    apart, together = chi_plot(x, y), chi_plot(x, x**3)
    assert apart.band == pytest.approx(1.78 / 800**0.5) and np.mean(abs(apart.chi) < apart.band) > 0.85
    assert together.chi == pytest.approx(1) and together.kendall == pytest.approx(1) == together.spearman


def test_diagnosis_agrees_with_the_index_and_with_scipy(device):
    picture = texture(1, height=128, width=128)
    found = gpuret.diagnose(picture, device=device)
    assert_close(found.shape, Index.build(picture).features["shape"][0])
    law = stats.weibull_min(found.shape[3], scale=found.scale[3])
    assert found.margin_gaps[3] == pytest.approx(stats.kstest(found.magnitudes[3], law.cdf).statistic, abs=1e-4)
    assert stats.kstest(found.samples[3], law.cdf).pvalue > 0.001
    t = found.copulas["t"]
    assert (
        t.parameters == 154
        and t.bic - t.aic == pytest.approx(154 * (np.log(1024) - 2))
        and t.aic < found.copulas["Clayton"].aic
    )
