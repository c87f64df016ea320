"""Plays with planted tastes, and list scores worked out with sets."""

import numpy as np
import pandas as pd


def plays(users=150, items=90, seed=0):
    """Each of three groups of users plays its own third of the items, and a few others. Counts vary."""
    random = np.random.default_rng(seed)
    alike = np.arange(users)[:, None] % 3 == np.arange(items) % 3
    user, item = np.nonzero(random.random((users, items)) < np.where(alike, 0.45, 0.02))
    counts = np.floor(random.random(len(user)) ** -0.8)
    frame = pd.DataFrame({"user": [f"u{n}" for n in user], "item": 10 * item, "plays": counts})
    return frame.sample(frac=1, random_state=seed, ignore_index=True)


def list_scores(score, items, train, test, top):
    """`score(user)` has a number for each of `items`."""
    seen, found, listed = train.groupby(train.columns[0])[train.columns[1]].agg(set), [], set()
    for user, wanted in test.groupby(test.columns[0])[test.columns[1]].agg(set).items():
        order = np.argsort(-score(user), kind="stable") if user in seen else []
        best = [item for item in items[order] if item not in seen[user]][:top] if len(order) else []
        listed |= set(best)
        hits = [place for place, item in enumerate(best) if item in wanted]
        ideal = sum(1 / np.log2(place + 2) for place in range(min(top, len(wanted))))
        found.append(
            [len(hits) / top, len(hits) / len(wanted), sum(1 / np.log2(n + 2) for n in hits) / ideal]
        )
    return dict(zip(("precision", "recall", "ndcg"), np.mean(found, axis=0), strict=True)) | {
        "coverage": len(listed) / len(items)
    }
