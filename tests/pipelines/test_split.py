import itertools

import numpy as np
import pandas as pd
import pytest
from tastes import plays

from matrixops.errors import Refusal
from matrixops.ingest import preview, splitting
from pipelines import CP, Split

COLUMNS = ["user", "item", "plays"]


@pytest.fixture
def split(tmp_path):
    numbers = itertools.count()

    def run(frame, **options):
        name = tmp_path / f"split-{next(numbers)}"
        frame.to_csv(f"{name}.csv", index=False)
        (task := Split(data=f"{name}.csv", out=name, **options)).run()
        assert task.complete()
        return [pd.read_parquet(name / part) for part in ("train", "test")]

    return run


def lines(*frames):
    return sorted(pd.concat(frames)[COLUMNS].itertuples(index=False))


@pytest.mark.parametrize("by", ["random", "user"])
def test_every_line_goes_to_one_part_whatever_the_order_and_the_budget(split, by):
    frame = pd.concat([plays(), plays()[:300]])
    options = {"by": by, "test": 0.3, "columns": ",".join(COLUMNS)}
    train, test = split(frame, **options)
    assert lines(train, test) == lines(frame)
    assert len(test) / len(frame) == pytest.approx(0.3, abs=0.03)
    assert train.merge(test, on=["user", "item"]).empty
    assert lines(split(frame[::-1], memory="16KB", **options)[1]) == lines(test)
    assert lines(split(frame, seed=1, **options)[1]) != lines(test)


def test_each_user_gives_a_share_and_keeps_an_entry(split):
    frame = pd.concat([plays(), pd.DataFrame({"user": list("abcdefgh"), "item": 10, "plays": 1})])
    train, test = split(frame[["user", "item"]], by="user", test=0.6)
    counts = frame.user.value_counts()
    assert set(train.user) == set(frame.user) and set(train.value) == {1}
    assert (test.user.value_counts().reindex(counts.index, fill_value=0) - 0.6 * counts).abs().max() < 1


@pytest.mark.parametrize("spelling", ["seconds", "dates"])
def test_the_newest_entries_are_the_test(split, spelling, monkeypatch):
    monkeypatch.setattr(splitting, "SAMPLE", 1000)
    monkeypatch.setattr(preview, "BATCH_BYTES", 2**13)
    frame = plays().astype({"item": object})
    frame.loc[len(frame) - 1, "item"] = "a word"
    days = np.random.default_rng(0).integers(100, size=len(frame))
    times = 1_700_000_000 + 86_400 * days
    frame["Timestamp"] = times if spelling == "seconds" else pd.to_datetime(times, unit="s")
    train, test = split(frame, by="time", columns=",".join(COLUMNS))
    first = min(range(100), key=lambda day: abs((days >= day).sum() - len(test)))
    frame = frame.astype({"item": str})
    assert (lines(train), lines(test)) == (lines(frame[days < first]), lines(frame[days >= first]))
    assert abs(first - 80) <= 6  # the sample has some 600 times


def test_a_third_column_of_times_is_no_value(split):
    train, test = split(plays().assign(plays=lambda f: f.index).rename(columns={"plays": "time"}), by="time")
    assert set(train.value) == {1} and len(test) == round(0.2 * len(plays()))


def test_a_fourth_column_is_not_guessed_at(split):
    with pytest.raises(Refusal, match="has 4 columns"):
        split(plays().assign(time=lambda frame: frame.index)[["user", "item", "time", "plays"]], by="time")


def test_the_parts_of_a_tensor_need_no_columns(split, fit, tmp_path):
    train, _ = split(plays().assign(day=lambda frame: frame.index % 4), columns="user,item,day,plays")
    model = fit(CP, tmp_path / "split-0/train", rank=3, iterations=1)
    assert (model.summary["shape"], model.summary["entries"]) == ([150, 90, 4], len(train))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "item"}, "--by is random"),
        ({"test": 20.0}, "--test is a share"),
        ({"by": "time"}, "Name its times with --time"),
        ({"by": "time", "time": "when"}, "no column 'when'"),
        ({"by": "time", "row_entries": "5"}, "no --row-entries"),
        ({"time": "when"}, "for --by time"),
        ({"test": 1e-9}, "No entry is left to test on"),
    ],
)
def test_mistakes_are_refused_and_leave_nothing(split, tmp_path, options, message):
    with pytest.raises(Refusal, match=message):
        split(plays(), **options)
    assert not (tmp_path / "split-0").exists()
