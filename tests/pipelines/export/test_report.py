import re
from html.parser import HTMLParser

import numpy as np
import pytest

from pipelines import NMF, TriFactorization
from pipelines.results.export import plots

COMMON = {"Convergence", "Settings", "Jobs"}
SECTIONS = {
    "NMF": {"Components", "Cluster sizes by recipe"},
    "ConvexNMF": {"Components", "Cluster sizes by recipe"},
    "TriFactorization": {
        "Blocks (S)",
        *(f"{what} by {mode}" for what in ("Clusters", "Cluster sizes") for mode in ("recipe", "ingredient")),
    },
    "FlexiFaCT": {"Components", "Held-out error"},
    "CP": {"Components"},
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


def test_a_tensor_has_a_profile_for_each_component_and_mode(example):
    labels = {attributes.get("aria-label") for _, attributes in Page(example("CP")[0]).tags}
    assert {
        f"Component {k} along {mode}" for k in range(4) for mode in ("user", "item", "timestamp")
    } <= labels


def test_the_block_picture_is_shaded_by_s(example):
    result, run = example("TriFactorization")
    shades = [float(attributes["fill-opacity"]) for tag, attributes in Page(result).tags if tag == "rect"]
    assert np.corrcoef(shades, run.factors["S"].ravel())[0, 1] > 0.999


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
        svg = plots.line(range(1, len(values) + 1), values, "iteration", "objective", None, logarithmic)
        path = re.search(r'class="line" d="M([^"]+)"', svg)[1]
        points = np.array([point.split() for point in path.split("L")], float)
        assert (points >= 0).all() and (points <= [plots.WIDTH, plots.HEIGHT]).all()
        assert (np.diff(points[:, 1]) >= 0).all()
