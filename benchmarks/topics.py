"""From a file of raw text to topics, beside the usual scikit-learn script."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measuring import Row, call, luigi, median_run

RANK = 10


def write_corpus(path: Path, size: int) -> None:
    """Documents of 400 words. Two fifths are stop words, and the others follow Zipf's law in their topic."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    rng, stop = np.random.default_rng(0), np.array(sorted(ENGLISH_STOP_WORDS), object)
    letters = rng.integers(ord("a"), ord("z") + 1, (100_000, 10), np.uint8)
    words = np.array([row[: rng.integers(4, 11)].tobytes().decode() for row in letters], object)
    orders = [rng.permutation(len(words)) for _ in range(RANK + 1)]
    with path.open("w") as file:
        file.write("id,body\n")
        for number in range(size // 3000):
            ranks = (len(words) ** rng.random((2, 120))).astype(int) - 1
            common, own = words[orders[-1][ranks[0]]], words[orders[number % RANK][ranks[1]]]
            sentences = rng.permutation(np.concatenate([common, own, rng.choice(stop, 160)])).reshape(20, 20)
            file.write(f'{number},"{" ".join(" ".join(each).capitalize() + "." for each in sentences)}"\n')


def with_scikit_learn(path: str, out: str) -> None:
    import pandas as pd
    from sklearn.decomposition import NMF
    from sklearn.feature_extraction.text import TfidfVectorizer

    X = TfidfVectorizer(stop_words="english", min_df=2, max_df=0.95).fit_transform(pd.read_csv(path)["body"])
    model = NMF(RANK, random_state=0)
    np.savez(out, F=model.fit_transform(X), G=model.components_)


def against_a_script(folder: Path, size: float) -> Iterator[Row]:
    write_corpus(path := folder / "corpus.csv", round(100e6 * size))
    peer = call(with_scikit_learn, path, folder / "peer.npz")
    for memory in ("1GB", "256MB"):
        ours = median_run(
            partial(
                luigi, "NMF", folder / "run", data=path, columns="id,body:words", rank=RANK, memory=memory
            )
        )
        yield {
            "Text, MB": round(path.stat().st_size / 1e6),
            "`--memory`": memory,
            "Ours, s": ours.seconds,
            "Script, s": peer.seconds,
            "Ratio": peer.seconds / ours.seconds,
            "MB, ours / its": f"{ours.megabytes} / {peer.megabytes}",
        }
