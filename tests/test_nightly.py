"""The nightly example, on a lake of the example plays."""

import datetime
from pathlib import Path

import luigi
import nightly
import pandas as pd
import pytest

import pipelines

DATES = [datetime.date(2026, 3, day) for day in (2, 3, 4)]


@pytest.fixture
def lake(tmp_path, monkeypatch):
    """The file of each day's partition."""
    monkeypatch.chdir(tmp_path)
    luigi.task_register.Register.clear_instance_cache()
    plays, files = pd.read_csv(Path(nightly.__file__).with_name("plays.csv")), {}
    for day, rows in plays.groupby(plays.time.str[:10]):
        files[datetime.date.fromisoformat(day)] = file = tmp_path / f"lake/dt={day}/part-0.parquet"
        file.parent.mkdir(parents=True)
        rows.to_parquet(file, index=False)
    return files


def nights(end=DATES[-1]):
    return luigi.build([nightly.Nights(start=DATES[0], end=end)], local_scheduler=True)


def published():
    """Each night's one file, and when it was written."""
    files = sorted(Path("published").glob("*/*.parquet"))
    assert len({file.parent for file in files}) == len(files)
    return {datetime.date.fromisoformat(f.parent.name[3:]): (f, f.stat().st_mtime_ns) for f in files}


def test_a_rewritten_day_rebuilds_its_night_and_the_later_ones(lake):
    assert nights(DATES[1])
    earlier = published()
    assert nights() and nights()
    before = published()
    assert list(before) == DATES and before | earlier == before
    first, second, _ = (pipelines.load(run) for run in sorted(Path("work").glob("*/model")))
    assert second.summary["entries"] > first.summary["entries"]
    assert second.summary["settings"]["init"].startswith(f"work/{DATES[0]}")

    late = pd.DataFrame(
        {"user": "late", "item": ["Red Gravity", "Dust Colony", "Comet Freight"], "time": "0"}
    )
    pd.concat([pd.read_parquet(lake[DATES[1]]), late]).to_parquet(lake[DATES[1]], index=False)
    assert nights()
    after = published()
    assert [after[date] == before[date] for date in DATES] == [True, False, False]
    lists = [pd.read_parquet(after[date][0]) for date in DATES]
    assert ["late" in set(each.user) for each in lists] == [False, True, True]
    assert lists[-1].merge(pd.read_parquet("lake"), on=["user", "item"]).empty


def test_old_lists_are_withdrawn_even_if_the_new_ones_fail_their_check(lake, monkeypatch):
    assert nights(DATES[1])
    pd.read_parquet(lake[DATES[1]])[5:].to_parquet(lake[DATES[1]], index=False)
    monkeypatch.setattr(nightly.Check, "threshold", "ndcg=0.99")
    assert not nights(DATES[1])
    assert list(published()) == DATES[:1]
    rebuilt = Path(f"work/{DATES[1]}-{nightly.version(DATES[1])}")
    assert (rebuilt / "lists.parquet").exists() and not (rebuilt / "scores.json").exists()
