"""What a release stored still loads, resumes, extends, starts other fits and serves."""

import json
import tarfile
from pathlib import Path

import numpy as np
import projective
import pyarrow.csv
import pytest
from folders import contents
from luigi.cmdline_parser import CmdlineParser
from oracles import distance
from released import FITS, ITERATIONS, OTHERS, PLANS, SHORT

import pipelines
from matrixops.errors import Refusal
from pipelines.models.nmf import NMFModel
from tasks.luigi_internals import console

ARCHIVES = sorted(Path(__file__).with_name("released").glob("*.tar.xz"))
assert projective.ProjectiveNMF  # importing it is what --module does


@pytest.fixture(autouse=True, params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(console, "take_over", lambda *_: None)  # this process is not the command's


def task(command, out):
    with CmdlineParser.global_instance([*command.split(), "--out", out]) as parser:
        return parser.get_task_obj()


def run(command, out):
    task(command, out).run()
    return pipelines.load(out)


def assert_as_released(model, name, tolerance=0.0):
    facts, factors = json.loads(Path(f"expected/{name}.json").read_text()), np.load(f"expected/{name}.npz")
    assert {factor: ids.tolist() for factor, ids in model.ids.items()} == facts["ids"]
    assert model.history == pytest.approx(facts["history"], rel=tolerance, abs=0)
    assert model.factors.keys() == factors.keys()
    for factor, values in factors.items():
        assert distance(model.factors[factor], values) <= tolerance


def rounding(model):
    return 1e-3 if model.factors[next(iter(model.factors))].dtype == np.float32 else 1e-8


@pytest.mark.parametrize("name", [*FITS, *ITERATIONS, *(f"{fit}-killed-{p}" for fit in FITS for p in PLANS)])
def test_a_run_loads_whole(name):
    assert_as_released(pipelines.load(name), name)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", FITS)
def test_a_killed_run_ends_as_the_release_would_have(name, plan):
    model = run(f"{FITS[name]} {SHORT} --plan {plan}", out := f"{name}-killed-{plan}")
    assert_as_released(model, f"{name}-undisturbed", rounding(model))
    fixed = {path.name for path in Path(out, "blocks/fixed").glob("*")}
    run(f"{FITS[name]} --tol 0 --iterations 1 --plan {plan}", "fresh")
    assert fixed == {path.name for path in Path("fresh/blocks/fixed").glob("*")}


@pytest.mark.parametrize("name", ITERATIONS)
def test_the_papers_steps_go_on(name):
    assert task(f"{ITERATIONS[name]} 2", name).complete()
    model = run(f"{ITERATIONS[name]} 3", name)
    assert_as_released(model, f"{name}-undisturbed", rounding(model))


@pytest.mark.parametrize("name", FITS)
def test_a_finished_run_is_complete_and_can_be_taken_further(name):
    before = pipelines.load(name)
    assert task(FITS[name], name).complete()
    further = run(f"{FITS[name]} --tol 0 --iterations {len(before.history) + 2}", name)
    assert len(further.history) == len(before.history) + 2
    assert further.history[:-3] == before.history[:-1]
    assert further.summary["relative_error"] < 1.01 * before.summary["relative_error"]


@pytest.mark.parametrize("name", FITS)
def test_a_run_starts_another_and_serves(name):
    earlier, before = pipelines.load(name), contents(Path(name))
    warm = run(f"{FITS[name]} --init {name} --iterations 3", "warm")
    assert warm.summary["relative_error"] < 1.1 * earlier.summary["relative_error"]
    data, at = FITS[name].split()[2], "--at month=2024-03" * (":month" in FITS[name])
    commands = {"Predict": f"--data {data}", "Recommend": at, "Transform": f"--data {data}"}
    for serving, options in commands.items():
        if (name, serving) != ("rule", "Transform"):  # a projective model has no factor for the rows
            task(f"{serving} --model {name} {options}", out := f"{serving}.csv").run()
            assert len(pyarrow.csv.read_csv(out)) >= earlier.summary["shape"][0]
    assert contents(Path(name)) == before


@pytest.mark.parametrize("name", [name for name in OTHERS if name.endswith(".csv")])
def test_a_served_file_is_complete_and_comes_out_the_same_again(name):
    assert task(OTHERS[name], name).complete()
    released = pyarrow.csv.read_csv(name)
    Path(name).unlink()
    task(OTHERS[name], name).run()
    for heading, column in pyarrow.csv.read_csv(name).to_pydict().items():
        expected = released[heading].to_pylist()
        assert column == (pytest.approx(expected, 1e-5, 1e-9) if isinstance(column[0], float) else expected)


@pytest.mark.parametrize(("name", "shape"), [("ingested", [96, 59]), ("generated", [30, 20])])
def test_blocks_are_complete_and_can_be_fitted(name, shape):
    assert task(OTHERS[name], name).complete()
    assert run(f"NMF --data {name} --rank 3", "fit").summary["shape"] == shape


def test_a_comparison_of_ranks_is_complete_and_takes_more():
    released = json.loads(Path("ranks/result/summary.json").read_text())["scores"]
    assert task(OTHERS["ranks"], "ranks").complete()
    task(OTHERS["ranks"] + ",4", "ranks").run()
    assert json.loads(Path("ranks/result/summary.json").read_text())["scores"][:-1] == released


@pytest.mark.parametrize("name", ["nmf", "coupled"])
def test_a_setting_that_a_run_lacks_takes_the_value_that_its_release_used(name):
    path = Path(name, "run.json")
    record, given = json.loads(path.read_text()), FITS[name].replace("-", "_")
    left_out = [key for key in record["settings"] if f"__{key} " not in given]
    assert len(left_out) > 15
    for key in left_out:
        settings = {other: value for other, value in record["settings"].items() if other != key}
        path.write_text(json.dumps(record | {"settings": settings}))
        assert task(FITS[name], name).complete(), key
    path.write_text(
        json.dumps(
            record | {"settings": {k: record["settings"][k] for k in record["settings"].keys() - left_out}}
        )
    )
    task(f"Recommend --model {name}" + " --at month=2024-03" * (name == "coupled"), "new.csv").run()
    with pytest.raises(Refusal, match="--seed was 0, not 1"):
        run(f"{FITS[name]} --seed 1", name)


def test_a_changed_default_leaves_old_runs_going_and_applies_to_new_ones(monkeypatch):
    monkeypatch.setattr(NMFModel, "former", {1: NMFModel.former[1] | {"init": "nndsvd"}})
    monkeypatch.setitem(NMFModel.__init__.__kwdefaults__, "init", "random")
    assert_as_released(run(f"{FITS['nmf']} {SHORT}", "nmf-killed-fused"), "nmf-undisturbed", 1e-8)
    assert run(FITS["nmf"], "new").summary["settings"]["init"] == "random"
    with pytest.raises(Refusal, match="--init was nndsvd, not random"):
        run(f"{FITS['nmf']} --init random", "nmf")
