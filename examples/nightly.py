"""A recommender that is fitted every night on a partitioned lake. docs/recommender.md explains it.

    PYTHONPATH=examples luigi --module nightly Nights --start 2026-03-02 --end 2026-03-04 --local-scheduler

Luigi takes an output that exists as done. So each night works in a folder that is named for the contents of
the partitions that it reads. A rewritten partition gives new names to that night and those after it.
"""

import datetime
import hashlib
import shutil
from functools import cache
from pathlib import Path

import luigi

import pipelines

LAKE, WORK, PUBLISHED = Path("lake"), Path("work"), Path("published")
DAY = datetime.timedelta(days=1)


@cache
def checksum(file: Path, *_status: int) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()


def version(date: datetime.date) -> str:
    """Of the partitions up to that date."""
    digest = hashlib.sha256()
    for file in sorted(LAKE.glob("dt=*/[!._]*")):
        if file.parent.name <= f"dt={date}":
            status = file.stat()
            digest.update(file.parent.name.encode() + checksum(file, status.st_ctime_ns, status.st_size))
    return digest.hexdigest()[:16]


class Night:
    """Each task of a night has these parameters."""

    start = luigi.DateParameter(description="the first night, which starts cold")
    date = luigi.DateParameter()
    version = luigi.Parameter()

    @property
    def folder(self) -> Path:
        return WORK / f"{self.date}-{self.version}"

    def of_night(self, task: type[luigi.Task]) -> luigi.Task:
        return task(start=self.start, date=self.date, version=self.version)


class Partition(luigi.ExternalTask):
    date = luigi.DateParameter()

    def output(self):
        return luigi.LocalTarget(LAKE / f"dt={self.date}")


class Plays(Night, pipelines.Split):
    """A cell stays on its side of a random split, so no earlier night has learned what this one tests."""

    data, columns, test = str(LAKE), "user,item", 0.1
    out = property(lambda self: self.folder / "split")
    partitions = property(lambda self: f"dt<={self.date}")

    def requires(self):
        return Partition(self.date)


class Tastes(Night, pipelines.ImplicitALS):
    rank = 4
    data = property(lambda self: self.folder / "split/train")
    out = property(lambda self: self.folder / "model")

    @property
    def yesterday(self):
        date = self.date - DAY
        return Fitted(start=self.start, date=date, version=version(date)) if date >= self.start else None

    @property
    def init(self):
        return self.yesterday and str(self.yesterday.folder / "model")

    def requires(self):
        return [self.of_night(Plays), self.yesterday or []]


class Fitted(Night, luigi.WrapperTask):
    """A fit checks the fits that it requires directly. This keeps it from checking every earlier night."""

    def requires(self):
        return self.of_night(Tastes)


class Check(Night, pipelines.Evaluate):
    threshold = "ndcg=baseline"
    data = property(lambda self: self.folder / "split/test")
    out = property(lambda self: self.folder / "scores.json")

    def requires(self):
        return self.of_night(Tastes)


class Lists(Night, pipelines.Recommend):
    data = property(lambda self: self.folder / "split/test")  # which the users have seen too
    out = property(lambda self: self.folder / "lists.parquet")

    def requires(self):
        return self.of_night(Tastes)


class Withdraw(Night, luigi.Task):
    """Lists of other data go first, even if the new ones then fail their check."""

    def stale(self) -> list[Path]:
        return [file for file in PUBLISHED.glob(f"dt={self.date}/*.parquet") if file.stem != self.version]

    priority = 1

    def complete(self):
        return not self.stale()

    def run(self):
        for file in self.stale():
            file.unlink()


class Publish(Night, luigi.Task):
    def requires(self):
        return [self.of_night(task) for task in (Lists, Check, Withdraw)]

    def output(self):
        return luigi.LocalTarget(PUBLISHED / f"dt={self.date}" / f"{self.version}.parquet")

    def run(self):
        if version(self.date) != self.version:
            shutil.rmtree(self.folder)  # it may hold either data
            raise RuntimeError(f"The lake changed during the night of {self.date}. Run the command again.")
        self.output().makedirs()
        draft = shutil.copy(self.input()[0].path, PUBLISHED / f"dt={self.date}" / ".draft")
        Path(draft).replace(self.output().path)


class Nights(luigi.WrapperTask):
    start, end = luigi.DateParameter(), luigi.DateParameter(default=datetime.date.today() - DAY)

    def requires(self):
        dates = (self.start + n * DAY for n in range((self.end - self.start).days + 1))
        return [Publish(start=self.start, date=date, version=version(date)) for date in dates]
