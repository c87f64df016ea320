"""What a reader sees of a report, on a phone and on a desk."""

import csv
from itertools import pairwise

import numpy as np
import pytest
from browser import new_page
from commands import RECIPES

import pipelines
from matrixops.store import FileStore
from pipelines import NMF, FlexiFaCT, SelectRank
from pipelines.results.export.ranks import rank_report
from pipelines.results.reading import read_summary

BOXES = "all => all.map(each => each.getBoundingClientRect()).map(box => [box.left, box.right, box.height])"


@pytest.fixture(scope="module")
def page():
    with new_page() as opened:
        yield opened


@pytest.fixture(params=[390, 1280])
def show(page, request):
    """Opens a run's report, and checks that nothing leaves the page or is too small to read."""

    def open_report(run):
        page.set_viewport_size({"width": request.param, "height": 800})
        page.goto((run / "result/report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == request.param
        labels = np.array(page.eval_on_selector_all("svg text", BOXES))
        assert labels[:, 0].min() >= 0 and labels[:, 1].max() <= request.param and labels[:, 2].min() >= 12
        return page

    return open_report


@pytest.fixture(scope="module")
def films(tmp_path_factory, data):
    run, folder = tmp_path_factory.mktemp("films"), data / "ml-latest-small"
    options = {"columns": "userId,movieId,timestamp:month,rating", "names": str(folder / "movies.csv")}
    options |= {"coupled": folder / "movies.csv", "coupled_columns": "movieId,genres:split,1.0"}
    FlexiFaCT(data=folder / "ratings.csv", biases=True, rank=32, out=run, **options).run()
    return run


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    run = tmp_path_factory.mktemp("ranks")
    SelectRank(data=RECIPES, ranks="5,8,32", iterations=30, out=run).run()
    return run


def test_signed_components_show_both_ends_by_well_known_names(show, films, data):
    page, model = show(films), pipelines.load(films)
    with open(data / "ml-latest-small/movies.csv", encoding="utf-8") as file:
        numbers = {title: number for number, title, _ in csv.reader(file)}
    rated = np.bincount(
        np.loadtxt(data / "ml-latest-small/ratings.csv", int, delimiter=",", skiprows=1, usecols=1)
    )
    cards, shown = page.locator("article").all(), []
    assert len({card.evaluate("card => getComputedStyle(card).borderTopColor") for card in cards}) == 32
    for k, card in enumerate(cards):
        assert card.locator("h4").all_inner_texts()[:2] == ["genres (A)", "movieId (V)"]
        assert model.ids["A"][abs(model.factors["A"][:, k]).argmax()] in card.locator("li").all_inner_texts()
        shown += [name for name in card.locator("p bdi").all_inner_texts() if name in numbers]
    counts = [rated[int(numbers[title])] for title in shown]
    assert len(shown) == 32 * 6 and min(counts) > 1 and np.median(counts) > 20
    assert (
        cards[0].locator("svg").evaluate_all("all => all.map(svg => svg.ariaLabel)")[0].endswith("timestamp")
    )
    assert cards[0].locator("svg text").all_text_contents()[2:] == ["1996-03", "2018-09"]


def test_the_curve_is_of_one_measure_and_the_held_out_error_leads(show, films):
    page, summary = show(films), pipelines.load(films).summary
    assert page.locator("dd").all_inner_texts()[:2] == [
        f"{summary['held_out'][-1]:.4g}",
        f"{summary['held_out_baseline']:.4g}",
    ]
    path = page.locator("[aria-label='objective by iteration'] path").get_attribute("d")
    assert path.count("L") + 1 == len(summary["history"]) - 1


def test_a_kl_fit_leads_with_its_divergence_and_lists_its_limit(show, fit, tmp_path):
    model = fit(NMF, RECIPES, tmp_path / "run", rank=4, loss="kl", iterations=1)
    page = show(tmp_path / "run")
    assert page.locator("dt").first.inner_text() == "KL divergence" and "Relative error" not in page.content()
    assert float(page.locator("dd").first.inner_text().replace(",", "")) == pytest.approx(model.history[-1])
    assert page.locator("tr", has_text="--iterations").inner_text().split() == ["--iterations", "1"]


def test_ranks_suggest_smaller_ones_and_lead_to_their_reports(show, ranks):
    page = show(ranks)
    assert "Add smaller ones" in page.inner_text("body")
    page.get_by_role("link", name="8", exact=True).click()
    assert page.locator("h1").inner_text() == "NMF of recipes.csv"
    assert page.locator("article").count() == 8


@pytest.mark.parametrize("chosen", [[1, 2, 4, 8, 16, 32, 64], range(100, 140)])
def test_the_ticks_of_ranks_do_not_overprint(show, ranks, tmp_path, chosen):
    summary = read_summary(FileStore(str(ranks)))
    scores = [summary["scores"][0] | {"rank": rank, "held_out_error": 1 / rank} for rank in chosen]
    (tmp_path / "result").mkdir()
    content = rank_report(summary | {"ranks": list(chosen), "scores": scores, "suggested_rank": chosen[2]})
    (tmp_path / "result/report.html").write_text(content, encoding="utf-8")
    ticks = show(tmp_path).eval_on_selector_all("text[dy='17']", BOXES)
    assert len(ticks) > 4 and all(left[1] < right[0] for left, right in pairwise(ticks))


def test_long_names_show_their_endings(show, fit, named, tmp_path):
    ids = [f"{'https://example.org/a/very/long/path/' * 5}{n}" for n in range(6)]
    header = ["a_long_heading_" * 8 + each for each in "abc"]
    fit(NMF, named(ids, header=header), tmp_path / "run", rank=2, columns=",".join(header))
    page = show(tmp_path / "run")
    names = page.locator("article li bdi")
    assert {name[-1] for name in names.all_inner_texts()} == set("012345")
    assert names.evaluate_all("all => all.every(name => name.scrollWidth <= name.parentNode.clientWidth)")
