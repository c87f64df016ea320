"""The commands whose folders are kept in tests/released, as a release left them.

To keep those of a new release, run this file with that release installed: `python released.py ARCHIVE`.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np

import pipelines

EXAMPLES = Path(__file__).parents[2] / "examples"
WORK = Path("/tmp/released")  # runs record the paths of their inputs

RECIPES = "--data recipes.csv --rank 3"
RATINGS = "--data ratings.csv --columns user,item,rating --rank 3"
MONTHS = "--data ratings.csv --columns user,item,timestamp:month,rating --rank 2"
GENRES = "--coupled items.csv --coupled-columns item,genres:split,1.0"

FITS = {
    "nmf": f"NMF {RECIPES}",
    "kl": f"NMF {RECIPES} --loss kl --l2 0.01",
    "convex": f"ConvexNMF {RECIPES} --weighting tfidf",
    "tri": f"TriFactorization {RECIPES} --column-rank 4",
    "cp": f"CP {MONTHS}",
    "flexifact": f"FlexiFaCT {RATINGS} --biases",
    "coupled": f"FlexiFaCT {MONTHS} {GENRES} --blocks 2",
    "rule": f"ProjectiveNMF {RECIPES}",
}
ITERATIONS = {
    "nmf-iteration": f"NMFIteration {RECIPES} --iteration",
    "subepoch": f"FlexiFaCTSubepoch {RATINGS} --blocks 3 --subepoch",
}
OTHERS = {
    "ingested": "Ingest --data recipes.csv",
    "generated": "Generate --rows 30 --columns 20 --entries 200",
    "ranks": "SelectRank --data recipes.csv --ranks 2,3",
    "predictions.csv": "Predict --model flexifact --data ratings.csv",
    "lists.csv": "Recommend --model flexifact --top 2",
    "loadings.csv": "Transform --model nmf --data recipes.csv",
}
PLANS = ("fused", "stepwise")
SHORT = "--tol 0 --iterations 8"  # of the fits that are killed
KILLED_AT = 4

# The user's rule, and a process that dies in the middle of a step.
KILLING = f"""
import os
from pipelines.fitting import loop
from projective import *
from tasks.engines.local import LocalEngine

def run(engine, job, store, monitor, run=LocalEngine.run):
    shuffled = run(engine, job, store, monitor)
    if job.folder.startswith("iterations/{KILLED_AT:06d}/"):
        os._exit(9)
    return shuffled

LocalEngine.run = run
loop.CHECKPOINT_SECONDS, loop.CHECKPOINT_SHARE = 0, float("inf")
"""


def _run(command, out, module="projective", status=0):
    luigi = Path(sys.executable).with_name("luigi")
    done = subprocess.run(
        [luigi, "--module", module, *command.split(), "--out", out, "--local-scheduler"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([".", os.environ.get("PYTHONPATH", ".")])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr


def _remember(run, name):
    """What the release itself read from a run."""
    model = pipelines.load(run)
    np.savez(f"expected/{name}.npz", **model.factors)
    facts = {"ids": {name: ids.tolist() for name, ids in model.ids.items()}, "history": model.history}
    Path(f"expected/{name}.json").write_text(json.dumps(facts))


def freeze(archive):
    shutil.copytree(EXAMPLES, WORK, ignore=shutil.ignore_patterns("__pycache__"))
    os.chdir(WORK)
    os.mkdir("expected")
    Path("killing.py").write_text(KILLING)
    for name, command in FITS.items():
        _run(command, name)
        _remember(name, name)
        _run(f"{command} {SHORT}", "undisturbed")
        _remember("undisturbed", f"{name}-undisturbed")
        shutil.rmtree("undisturbed")
        for plan in PLANS:
            _run(f"{command} {SHORT} --plan {plan}", f"{name}-killed-{plan}", "killing", status=9)
            _remember(f"{name}-killed-{plan}", f"{name}-killed-{plan}")
    for name, command in ITERATIONS.items():
        _run(f"{command} 2", name)
        _remember(name, name)
        _run(f"{command} 3", "undisturbed")
        _remember("undisturbed", f"{name}-undisturbed")
        shutil.rmtree("undisturbed")
    for name, command in OTHERS.items():
        _run(command, name)
    os.remove("killing.py")
    shutil.rmtree("__pycache__", ignore_errors=True)
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(".", filter=lambda entry: entry.replace(uname="", gname="", deep=False))
    shutil.rmtree(WORK)


if __name__ == "__main__":
    freeze(os.path.abspath(sys.argv[1]))
