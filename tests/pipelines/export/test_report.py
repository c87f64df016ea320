import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from commands import RECIPES
from oracles import counts
from scipy import sparse
from scipy.io import mmwrite
from sklearn.metrics import adjusted_rand_score

import pipelines
from pipelines import CP, NMF, TriFactorization
from pipelines.results.export import plots

COMMON = {"Convergence", "Settings", "Jobs"}
CLUSTERS = {"Structure", "Cluster sizes by recipe"}
SECTIONS = {
    "NMF": CLUSTERS | {"Components", "Top names by component (G)"},
    "ConvexNMF": CLUSTERS | {"Components", "Top names by component (F)"},
    "TriFactorization": CLUSTERS
    | {"Blocks (S)", "Top names by component (G)", "Cluster sizes by ingredient"}
    | {"Clusters by recipe", "Clusters by ingredient"},
    "FlexiFaCT": {"Components", "Held-out error", "Top names by component (A)"},
    "CP": {"Components", "Top names by component (U)"},
}


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.source, self.tags, self.texts = (result / "report.html").read_text(encoding="utf-8"), [], []
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.tags and text.strip():
            self.texts.append((self.tags[-1][0], text))

    def within(self, wanted):
        return [text for tag, text in self.texts if tag == wanted]

    def is_inert(self):
        active = {"script", "link", "img", "iframe", "object", "a"} & {tag for tag, _ in self.tags}
        names = {name for _, attributes in self.tags for name in attributes}
        return not active and not any(re.match("on|src|href", name) for name in names)


@pytest.mark.parametrize("model", SECTIONS)
def test_a_report_stands_alone_and_has_the_sections_of_its_model(example, model):
    result, run = example(model)
    page = Page(result)
    assert set(page.within("h2")) == COMMON | SECTIONS[model]
    assert page.is_inert() and not re.search(r"url\(|@import|\bnan\b|\binf\b", page.source)
    assert not re.search(r"\w/(recipes|ratings|items)", page.source), "a path is shown"
    assert f"{run.summary['relative_error']:.4g}" in page.within("dd")
    assert {names[0] for top in run.summary["top"].values() for names in top} <= set(page.within("bdi"))


def profiled(result):
    return set(re.findall(r'aria-label="Component 0 along ([^"]*)"', Page(result).source))


def test_only_modes_whose_order_means_something_are_plotted(example, fit, tmp_path):
    assert profiled(example("CP")[0]) == {"timestamp"}
    random, waves = np.random.default_rng(0), np.exp(-((np.arange(80)[:, None] - [20, 50]) ** 2) / 90)
    fit(
        CP,
        np.einsum("ik,jk,lk->ijl", random.random((40, 2)), waves, random.random((30, 2))),
        tmp_path / "run",
        rank=2,
    )
    assert profiled(tmp_path / "run/result") == {"column"}


def test_the_block_picture_is_shaded_by_s(example):
    result, run = example("TriFactorization")
    cells = re.findall(
        r'<td(?: style="--s:(\d+)%")?>', Page(result).source.split("Blocks (S)")[1].split("</table>")[0]
    )
    assert np.corrcoef([float(shade or 0) for shade in cells], run.factors["S"].ravel())[0, 1] > 0.999


def test_the_structure_plot_stacks_each_rows_shares():
    svg = plots.structure(np.array([[1, 0], [0.25, 0.75], [0.25, 0.75]]), "")
    assert re.findall(r' d="([^"]+)"', svg) == ["M0 100V0h3V100Z", "M0 100V0h1V75h2V100Z"]


def cautions(run):
    return " ".join(Page(run / "result").within("li"))


def test_a_component_that_follows_the_size_of_rows_is_pointed_out(fit, tmp_path):
    random, topics = np.random.default_rng(0), np.kron(np.eye(2), np.ones(10))
    kinds, sizes = topics[random.integers(2, size=200)], random.uniform(1, 30, (200, 1))
    fit(NMF, random.poisson(10 * kinds * sizes), tmp_path / "kinds", rank=2)
    fit(NMF, random.poisson(20 * topics[0] + topics[1] * sizes * 3), tmp_path / "sizes", rank=2)
    assert not cautions(tmp_path / "kinds")
    assert "Components 0 and 1 follow each row's total" in cautions(tmp_path / "sizes")


def test_empty_components_and_an_unfinished_fit_are_pointed_out(fit, tmp_path):
    start = {"F": np.ones((40, 2)) * [1, 0], "G": np.ones((30, 2)) * [1, 0]}
    fit(
        NMF,
        np.random.default_rng(0).random((40, 30)),
        tmp_path / "run",
        start,
        rank=2,
        iterations=1,
        solver="mu",
    )
    assert "Component 1 is empty" in cautions(tmp_path / "run") and "not converged" in cautions(
        tmp_path / "run"
    )


def test_a_component_that_follows_the_sample_is_pointed_out(fit, tmp_path):
    random, genes = np.random.default_rng(0), [f"g{n}" for n in range(20)]
    for name in "ab":
        counts = random.poisson(3 + 20 * np.eye(4)[random.integers(2, size=60)].repeat(5, axis=1))
        counts[:, 15:] += 20 * (name == "b")
        (folder := tmp_path / name).mkdir()
        mmwrite(folder / "matrix.mtx", sparse.coo_array(counts.T))
        (folder / "genes.tsv").write_text("".join(f"{gene}\t{gene}\n" for gene in genes))
        (folder / "barcodes.tsv").write_text("".join(f"c{n}\n" for n in range(60)))
    run = fit(NMF, f"{tmp_path}/[ab]", tmp_path / "run", rank=3)
    batch = run.factors["G"][15:].sum(axis=0).argmax()
    assert f"Component {batch} follows the sample" in cautions(tmp_path / "run")


def test_labels_only_write_the_report_again(command, tmp_path):
    words, result = ["NMF", "--data", RECIPES, "--rank", 4, "--out", "run"], tmp_path / "run/result"
    command(*words)
    found = pd.read_csv(result / "F_labels.csv")
    known = found.assign(cluster=[f"<b>{min(k, 2)}" for k in found["cluster"]])
    known[::-1].to_csv(tmp_path / "known.csv", index=False)

    def stamps():
        return {path: path.stat().st_mtime_ns for path in result.parent.rglob("*.*") if path.is_file()}

    before = stamps()
    command(*words, "--labels", "known.csv")
    after, page = stamps(), Page(result)
    assert {path.name for path in after if after[path] != before.get(path)} <= {
        "report.html",
        "summary.json",
        "run.log",
    }
    assert f"{adjusted_rand_score(known['cluster'], found['cluster']):.3f}" in page.within("dd")
    table = pd.crosstab(known["cluster"], found["cluster"]).to_numpy()
    assert page.within("td")[:4] == list(map(str, table[table > 0]))
    assert page.is_inert() and page.within("bdi").count("<b>2") == 2  # in the table, and above its strip

    command(*words, "--labels", "known.csv")
    assert stamps() == after
    (tmp_path / "known.csv").write_text("x,1\ny,2\n")
    assert "none of the model's ids" in command(*words, "--labels", "known.csv", succeeds=False).stderr
    assert "does not exist" in command(*words, "--labels", "no.csv", succeeds=False).stderr
    assert pipelines.load(result.parent).summary["labels"]["labelled"] == len(found)


def test_a_report_that_the_user_edited_is_kept_when_labels_come(fit, tmp_path):
    fit(NMF, RECIPES, run := tmp_path / "run", rank=4)
    (run / "result/report.html").write_text("mine")
    fit(NMF, RECIPES, run, rank=4, labels=run / "result/F_labels.csv")
    assert (run / "result/report.1.html").read_text() == "mine" and "1.000" in Page(run / "result").within(
        "dd"
    )


def test_a_report_does_not_grow_with_the_data(fit, tmp_path):
    for rows in 2000, 40_000:
        fit(NMF, counts(rows, rows // 40, 40 / rows * 10), tmp_path / str(rows), rank=4, iterations=3)
    small, large = (len(Page(tmp_path / f"{rows}/result").source) for rows in (2000, 40_000))
    assert large < 1.2 * small


def test_the_jobs_add_up_to_those_of_the_run(example):
    result, run = example("NMF")
    runs = re.findall(r"<tr><td>[^<]*</td><td>(\d+)</td><td>", Page(result).source)
    assert sum(map(int, runs)) == sum(cost["jobs"] for cost in run.summary["costs"].values())


@pytest.mark.parametrize("model", [NMF, TriFactorization])
def test_users_text_stays_text(fit, named, tmp_path, model):
    ids = ["<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "</style>&amp;", "' onclick='x"]
    header = ["<iframe>", '" onload="x', "<object>"]
    path = named(ids, "<img src=x>.csv", header)
    fit(model, path, rank=2, columns=",".join(header), out=tmp_path / "run")
    page = Page(tmp_path / "run/result")
    assert page.is_inert()
    assert set(ids) <= set(page.within("bdi"))
    assert page.within("h1") == [f"{model.__name__} of <img src=x>.csv"]


@pytest.mark.parametrize("values", [[3.0], [0, 0], [5, 5, 5], [1e-24, 9e-25], [1e300, 1], range(5000, 0, -1)])
def test_any_history_is_drawn_inside_its_plot(values):
    for logarithmic in {False, min(values) > 0}:
        svg = plots.line(values, "iteration", "objective", logarithmic)
        path = re.search(r'class="line" d="M([^"]+)"', svg)[1]
        points = np.array([point.split() for point in path.split("L")], float)
        assert (points >= 0).all() and (points <= 100).all()
        assert (np.diff(points[:, 1]) >= 0).all()
