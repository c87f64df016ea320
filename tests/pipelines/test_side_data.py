"""Several side data sets in one FlexiFaCT fit, and new ids that only side data has."""

import numpy as np
import pandas as pd
import pytest

import pipelines
from matrixops.errors import Refusal
from pipelines import FlexiFaCT, Predict, Recommend, Transform, estimators

COLUMNS = ["item,genre,1.0", "", ""]


def entries(values, kept, **modes):
    ids = {
        name: [f"{letter}{n}" for n in index]
        for (name, letter), index in zip(modes.items(), kept.nonzero(), strict=True)
    }
    return pd.DataFrame(ids | {"value": values[kept]})


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Items from i50 on have no ratings, and those from i55 on are in no file of the fit."""
    folder, random = tmp_path_factory.mktemp("sides"), np.random.default_rng(0)
    U, V, A, B, C = (random.standard_normal((size, 3)) for size in (80, 60, 6, 12, 9))
    X, item = U @ V.T, np.arange(60)
    frames = {
        "ratings": entries(X, (random.random(X.shape) < 0.5) & (item < 50), user="u", item="i"),
        "genres": entries(V @ A.T, (V @ A.T > 0) & (item != 52)[:, None], item="i", genre="g"),
        "ages": entries(C @ U.T, random.random((9, 80)) < 0.7, trait="t", user="u"),
        "sounds": entries(V @ B.T, random.random((60, 12)) < 0.8, item="i", sound="s"),
    }
    for name, frame in frames.items():
        frame.to_csv(folder / f"all-{name}.csv", index=False)
        is_new = frame.get("item", frame.value).isin([f"i{n}" for n in range(55, 60)])
        frame[~is_new].to_csv(folder / f"{name}.csv", index=False)
    options = {"coupled": [folder / f"{name}.csv" for name in list(frames)[1:]], "coupled_columns": COLUMNS}
    options |= {
        "data": folder / "ratings.csv",
        "rank": 3,
        "blocks": 3,
        "l2": 0.01,
        "coupled_weight": [0.1, 0.5, 2.0],
    }
    FlexiFaCT(out=folder / "run", **options).run()
    return folder, options, X


def test_the_objective_has_each_side_with_its_mode_and_weight(planted):
    model, objective = pipelines.load(planted[0] / "run"), 0
    sets = {"ratings": ("UV", 1), "genres": ("VA", 0.1), "ages": ("BU", 0.5), "sounds": ("VC", 2)}
    for name, (keys, weight) in sets.items():
        frame, (L, R) = (
            pd.read_csv(planted[0] / f"{name}.csv"),
            (model.factors[key].astype(float) for key in keys),
        )
        i, j = (pd.Index(model.ids[key]).get_indexer(frame.iloc[:, n]) for n, key in enumerate(keys))
        errors = L @ R.T
        errors[i, j] -= 1 if name == "genres" else frame.value
        objective += weight * np.sum((errors if name == "genres" else errors[i, j]) ** 2)
        objective += 0.01 * (np.sum(L[i] ** 2) + np.sum(R[j] ** 2))
    assert model.history[-1] == pytest.approx(objective, rel=1e-5)
    assert model.summary["coupled_2_factors"] == ["B", "U"] and len(model.ids["V"]) == 55
    assert model.summary["rmse"] < 0.1


def test_the_command_the_task_and_the_estimator_give_the_same_bits(planted, command, tmp_path):
    folder, options, _ = planted
    given = [
        (name, each)
        for name, value in options.items()
        for each in (value if isinstance(value, list) else [value])
    ]
    command(
        "FlexiFaCT",
        *(f"--{name.replace('_', '-')}={value}" for name, value in given),
        "--threads=1",
        "--out=run",
    )
    frames = [pd.read_csv(path) for path in options["coupled"]]
    shared = {name: options[name] for name in ("blocks", "l2", "coupled_weight", "coupled_columns")}
    estimator = estimators.FlexiFaCT(3, coupled=frames, **shared).fit(options["data"])
    for factors in pipelines.load(tmp_path / "run").factors, estimator.factors_:
        np.testing.assert_array_equal(factors["V"], pipelines.load(folder / "run").factors["V"])
    task = FlexiFaCT(out=folder / "run", **options)
    assert task.complete() and FlexiFaCT.from_str_params(task.to_str_params()).complete()
    with pytest.raises(Refusal, match="contents of --coupled-3"):
        FlexiFaCT(
            out=folder / "run", **options | {"coupled": [*options["coupled"][:2], folder / "all-sounds.csv"]}
        ).run()


def test_new_items_are_folded_in_and_served(planted, tmp_path):
    folder, _, X = planted
    sides, new = (
        [folder / "all-genres.csv", None, folder / "all-sounds.csv"],
        [f"i{n}" for n in range(55, 60)],
    )
    model = pipelines.load(folder / "run").fold_in(sides)
    cells = pd.MultiIndex.from_product([[f"u{n}" for n in range(80)], new], names=["user", "item"]).to_frame()
    found = model.predict(cells.user, cells.item)
    assert np.linalg.norm(found - X[:, 55:].ravel()) < 0.1 * np.linalg.norm(X[:, 55:])

    A, C = (pd.DataFrame(model.factors[name], model.ids[name], dtype=float) for name in "AC")
    genres, sounds = (pd.read_csv(path).query("item == 'i57'") for path in sides[::2])
    heard = C.loc[sounds.sound].to_numpy()
    H = 0.1 * A.T @ A + 2 * heard.T @ heard + 0.01 * (len(genres) + len(sounds)) * np.eye(3)
    expected = np.linalg.solve(H, 0.1 * A.loc[genres.genre].sum() + 2 * sounds.value.to_numpy() @ heard)

    cells.to_csv(tmp_path / "cells.csv", index=False)
    tables = {}
    for task, data in (Transform, None), (Predict, tmp_path / "cells.csv"), (Recommend, None):
        task(
            model=folder / "run", coupled=sides, data=data, out=(out := tmp_path / f"{task.__name__}.csv")
        ).run()
        tables[task] = pd.read_csv(out)
    np.testing.assert_allclose(tables[Transform].set_index("id").loc["i57"], expected, rtol=1e-4)
    np.testing.assert_allclose(tables[Predict].prediction, found, atol=1e-5)
    assert tables[Transform].id.tolist() == new and set(new) <= set(tables[Recommend].item)
    assert [item.id for item in model.recommend("u0")] == tables[Recommend].item[:10].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coupled_columns": COLUMNS[0]}, "3 --coupled and 1 --coupled-columns"),
        ({"coupled_weight": [1.0, 2.0]}, "3 --coupled and 2 --coupled-weight"),
        ({"coupled_weight": [1.0, 0.0, 1.0]}, "--coupled-weight must be above 0"),
        ({"coupled_mode": ["", "item", ""]}, "ages.csv shares no id with item"),
    ],
)
def test_mistakes_are_refused(planted, tmp_path, change, message):
    with pytest.raises(Refusal, match=message):
        FlexiFaCT(out=tmp_path / "run", **planted[1] | change).run()


def test_folding_in_needs_a_place_for_each_side(planted):
    with pytest.raises(Refusal, match="had 3 side data sets"):
        pipelines.load(planted[0] / "run").fold_in(planted[0] / "all-genres.csv")


@pytest.mark.long
def test_decades_and_tags_add_to_the_genres_of_movielens(data):
    ratings, movies, tags = (
        pd.read_csv(data / f"ml-latest-small/{name}.csv") for name in ("ratings", "movies", "tags")
    )
    decades = movies.assign(decade=movies.title.str.extract(r"\((\d{3})\d\)\s*$")[0]).dropna()
    columns = ["movieId,genres:split,1.0", "movieId,decade,1.0", "userId,tag,1.0"]
    model = estimators.FlexiFaCT(32, biases=True, coupled=[movies, decades, tags], coupled_columns=columns)
    train, test = ratings.drop(ratings.index[9::10]), ratings[9::10]
    found = model.fit(train.iloc[:, :3]).predict(test.iloc[:, :2], return_fallback=True)[0]
    assert np.sqrt(np.mean((found - test.rating) ** 2)) < 0.826
