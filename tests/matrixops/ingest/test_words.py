"""Raw text, against scikit-learn's vectorizers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

import pipelines
from matrixops.errors import Refusal
from matrixops.ingest import Reading, fingerprint, mode_names
from matrixops.ingest.readers import open_source

TOPICS = [
    ["Oven", "bread,", "the", "FLOUR’s", "rise;", "café—crème", "(yeast)", "a", "220", "well-done"],
    ["Goal!", '"match"', "of\nthe", "referee’s", "ΩΜΈΓΑ", "team_b", "x", "cup"],
]
RAW = {"weighting": "none", "column_entries": "1"}


def texts(count):
    rng = np.random.default_rng(0)
    found = [
        " ".join(rng.choice(TOPICS[n % 2], rng.integers(14, 30))) + f" always only{n}" for n in range(count)
    ]
    return [*found[:3], "", *found[3:]]


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("kind", ["csv", "tsv", "parquet", "jsonl", "frame"])
def test_words_are_counted_and_weighted_as_by_scikit_learn(load, tmp_path, kind, pairs):
    frame, path = pd.DataFrame({"kind": "news", "body": texts(1500)}), tmp_path / f"x.{kind}"
    if kind in ("csv", "tsv"):
        frame.to_csv(path, index=False, sep="," if kind == "csv" else "\t")
    frame.to_parquet(path) if kind == "parquet" else None
    frame.to_json(path, orient="records", lines=True) if kind == "jsonl" else None
    loaded = load(frame if kind == "frame" else path, memory=2**22, columns="body:words", word_pairs=pairs)
    oracle = TfidfVectorizer(stop_words="english", min_df=2, max_df=0.95, ngram_range=(1, 1 + pairs))
    expected = oracle.fit_transform(frame["body"]).toarray()
    assert loaded.ids(1) == oracle.get_feature_names_out().tolist()
    assert mode_names(loaded.matrix) == ["document", "word"]
    np.testing.assert_allclose(loaded.array(), expected, rtol=1e-12)


def test_a_large_file_is_cut_between_documents(load, write):
    text = "body\n" + "cat dog\n" * 10_000 + ('"cat\n' + 'fish ""dog""\n' * 2000 + '"\n') * 120
    path = write("x.csv", text)
    assert len(open_source(path, Reading("body:words")).parts) > 2
    counts = load(path, memory=2**22, columns="body:words", **RAW).array()
    assert counts.tolist() == [[1, 1, 0]] * 10_000 + [[1, 2000, 2000]] * 120


def test_words_follow_unicode(load):
    frame = pd.DataFrame({"id": ["a", "b"], "body": ["Cafe\u0301 CAFÉ ﬁsh\u00a0हिन्दी। ab", None]})
    loaded = load(frame, columns="id,body:words", **RAW)
    assert loaded.entries() == [("a", "ab", 1), ("a", "café", 2), ("a", "fish", 1), ("a", "हिन्दी", 1)]
    assert loaded.ids(0) == ["a", "b"]


def test_stop_words_are_english_or_none_or_the_users(load, write):
    data, options = write("x.csv", "body\nthe cat und DER Hund\n"), RAW | {"columns": "body:words"}
    assert load(data, **options).ids(1) == ["cat", "der", "hund", "und"]
    assert load(data, stop_words="none", **options).ids(1) == ["cat", "der", "hund", "the", "und"]
    assert load(data, stop_words=write("de.txt", "Der\nund\n"), **options).ids(1) == ["cat", "hund", "the"]


def test_words_may_be_one_mode_of_a_tensor(load, write):
    data = write("x.csv", "who,day,body,likes\nann,2024-01-05,cat cat dog,3\n")
    expected = [("ann", "2024-01", "cat", 6), ("ann", "2024-01", "dog", 3)]
    assert load(data, columns="who,day:month,body:words,likes").entries() == expected


def test_a_folder_has_a_document_in_each_file(load, write, tmp_path):
    documents = {"a/1.txt": "cat dog\n" * 30_000, "a/2.txt": "", "b/1.md": "\ufeffDog fish"}
    for name, text in documents.items():
        write(f"docs/{name}", text)
    loaded = load(tmp_path / "docs", memory=2**22, format="text", **RAW)
    assert loaded.ids(0) == list(documents)
    assert np.array_equal(loaded.array(), CountVectorizer().fit_transform(documents.values()).toarray())
    before = fingerprint(tmp_path / "docs", Reading(format="text"))
    (tmp_path / "docs/a/2.txt").rename(tmp_path / "docs/a/3.txt")
    assert fingerprint(tmp_path / "docs", Reading(format="text")) != before
    write("docs/scan.pdf", b"%PDF\xe2\xe3")
    with pytest.raises(Refusal, match="scan.pdf is not utf-8 text"):
        load(tmp_path / "docs", format="text")


@pytest.mark.parametrize("columns", ["", "kind,body", "kind,body,1.0", "1,2,1.0"])
def test_prose_gets_the_hint(load, tmp_path, columns):
    frame = pd.DataFrame({"kind": "news", "body": texts(20)})
    frame.to_csv(tmp_path / "x.csv", index=False)
    for source in (frame, tmp_path / "x.csv"):
        with pytest.raises(Refusal, match="--columns body:words"):
            load(source, columns=columns)


def test_a_model_takes_raw_text_as_it_took_its_own(write, tmp_path):
    frame, run = pd.DataFrame({"id": range(41), "body": texts(40)}), str(tmp_path / "run")
    frame.to_csv(data := str(tmp_path / "x.csv"), index=False)
    options = {"columns": "id,body:words", "word_pairs": True, "stop_words": write("stop.txt", "bread goal")}
    pipelines.NMF(data=data, rank=2, tol=1e-9, out=run, **options).run()
    (tmp_path / "stop.txt").unlink()
    F = pipelines.load(run).factors["F"]
    np.testing.assert_allclose(pipelines.load(run).transform(texts(40)), F, atol=1e-3 * F.max())
    for n, text in enumerate(frame["body"]):
        write(f"docs/{n:02}.txt", text + " unheard")
    for number, new in enumerate([{"data": data}, {"data": str(tmp_path / "docs"), "format": "text"}]):
        pipelines.Transform(model=run, out=(out := str(tmp_path / f"{number}.csv")), **new).run()
        np.testing.assert_allclose(pd.read_csv(out).filter(like="component"), F, atol=1e-3 * F.max())
