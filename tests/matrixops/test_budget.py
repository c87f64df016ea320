import re

import numpy as np
import pytest

from matrixops.budget import FLOOR, MB, Budget, parse_size
from matrixops.errors import Refusal
from matrixops.job import Job, reference
from matrixops.matrix import Layout
from matrixops.storage.scratch import ScratchStore
from tasks.engines.local import LocalEngine
from tasks.engines.session import Session


@pytest.mark.parametrize(("text", "size"), [("1GB", 2**30), ("1.5 g", 3 * 2**29), ("64KiB", 2**16)])
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["512", "1073741824", "1.5", "512B", "0GB", "GB", "-1GB"])
def test_a_size_without_a_unit_or_next_to_nothing_is_refused(text):
    with pytest.raises(Refusal, match="512MB or 2GB"):
        parse_size(text)


@pytest.mark.parametrize("memory", [2**12, 10**8, 2**31, 2**40 + 1])
@pytest.mark.parametrize("share", [0, 0.001, 0.1, 0.26, 0.5, 0.56])
def test_the_shares_that_are_alive_together_add_up(memory, share):
    budget, peak = Budget(memory), int(memory * share)
    running = peak * budget.threads(peak)
    assert budget.held_input + budget.resident + running + budget.shuffle(running) <= memory


def test_a_tiny_budget_is_refused_only_where_it_would_make_a_flood_of_files():
    assert len(Layout(2**13, 4, "float64").cuts((100, 10), np.arange(101) * 10)[0]) > 2
    shape, indptr = (10**6, 10), np.arange(10**6 + 1) * 10
    with pytest.raises(Refusal, match="Use --memory 32MB"):
        Layout(2**13, 4, "float64").cuts(shape, indptr)
    assert len(Layout(FLOOR, 4, "float64").cuts(shape, indptr)[0]) < 100


def test_the_blocks_of_a_transpose_are_cut_for_the_budget():
    columns = Layout(2**30, 8, "float64").cuts((10**6, 2000), np.arange(10**6 + 1) * 600)[1]
    assert 12 * 600 * 10**6 / (len(columns) - 1) <= Budget(2**30).transposed_block


def fill(context, index):
    context.write("ones", index, {"values": np.ones(10)})


def job(folder, peak):
    return Job("Pass", "ones", folder, reference(fill), 1, peak=peak)


def test_a_job_that_exceeds_the_budget_is_refused_with_a_size_that_does():
    with ScratchStore(MB) as store:
        with pytest.raises(Refusal, match="takes about 100 MB, and --memory is 64 MB") as refusal:
            Session(store, LocalEngine(2, 64 * MB)).run([job("out", 100 * MB)])
        assert not store.has("out")
        enough = parse_size(re.search(r"Use --memory (\w+)", str(refusal.value))[1])
        Session(store, LocalEngine(2, enough)).run([job("out", 100 * MB)])
        assert store.has("out")


def test_the_stores_give_way_to_a_job_that_needs_their_room():
    def is_mapped(folder):
        return inner.read(folder, "ones")["values"].base.base is not None

    engine = LocalEngine(2, 64 * MB)
    with ScratchStore(MB) as outer, ScratchStore(MB, outer) as inner:
        Session(outer, engine).run([job("first", MB)])
        Session(inner, engine).run([job("second", 32 * MB)])
        assert not (is_mapped("first") or is_mapped("second"))
        Session(inner, engine).run([job("third", 60 * MB)])
        assert all(map(is_mapped, ("first", "second", "third")))
        assert inner.read("first", "ones")["values"].tolist() == [1] * 10
