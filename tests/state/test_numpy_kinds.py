"""NumPy's other kinds of array, foreign buffers, and arrays that a restore replaces."""

import pickle

import numpy as np
import pytest

import relume
from tests.support.alone import resume, run, save
from tests.support.ranks import run_ranks


def test_a_masked_array_is_filled_in_place_and_its_views_follow(tmp_path):
    save(tmp_path, sea=np.ma.array([1.0, 2, 3], mask=[0, 1, 0], fill_value=-9, hard_mask=True))
    sea = np.ma.array(np.zeros(3), mask=[1, 0, 0])
    inner = sea[1:]
    resume(tmp_path, sea=sea)
    assert (sea.filled().tolist(), sea.data[1], sea.hardmask, inner.tolist()) == ([1, -9, 3], 2, True, [None, 3])


@pytest.mark.parametrize("saved, live", [(np.ma.nomask, [1, 0]), ([0, 1], np.ma.nomask)])
def test_a_mask_comes_and_goes(tmp_path, saved, live):
    save(tmp_path, sea=np.ma.array([1, 2], "i1", mask=saved))
    resume(tmp_path, sea=(sea := np.ma.array([0, 0], "i1", mask=live)))
    assert np.array_equal(sea.mask, saved) and sea.data.tolist() == [1, 2]


def test_a_masked_shard_reshards(tmp_path):
    whole = np.ma.masked_greater(np.arange(6.0), 3)

    def job(group, source):
        first, last = (6 * each // group.size for each in (group.rank, group.rank + 1))
        local = source[first:last].copy().shrink_mask()
        with relume.Checkpointer(tmp_path, group=group) as ckpt:
            ckpt.track(sea=relume.Shard(local, offset=[first], shape=[6]))
            ckpt.save(ckpt.resume() + 1)
        return local.tolist()

    run_ranks(3, lambda group: job(group, whole))
    assert run_ranks(2, lambda group: job(group, np.ma.zeros(6))) == [[0, 1, 2], [3, None, None]]
    assert relume.open(tmp_path)["sea"].tolist() == whole.tolist()


def test_a_seed_sequence_spawns_on(tmp_path):
    seeds = np.random.SeedSequence(5)
    seeds.spawn(3)
    save(tmp_path, seeds=seeds)
    resume(tmp_path, seeds=(live := np.random.SeedSequence()))
    assert live.spawn(1)[0].generate_state(2).tolist() == seeds.spawn(1)[0].generate_state(2).tolist()


def test_ragged_arrays_keep_their_items(tmp_path):
    def cells(*lengths):
        return np.array([np.full(length, length) for length in lengths], object)

    save(tmp_path, cells=cells(1, 2))
    resume(tmp_path, cells=(live := cells(0, 3)))
    assert [each.tolist() for each in live] == [[1], [2, 2]]


def test_a_read_only_buffer_of_another_library_is_refused_on_saving_and_on_loading(tmp_path):
    pointer = pickle.PickleBuffer(b"ab")
    with pytest.raises(relume.SaveError, match=r"state/w: .*read-only array.*relume.register"):
        save(tmp_path / "new", state={"w": pointer})
    save(tmp_path / "old", state={"w": bytearray(b"ab")})
    with pytest.raises(relume.MismatchError, match="read-only array"):
        resume(tmp_path / "old", state={"w": pointer})


@pytest.mark.parametrize("fresh", [np.zeros(8), np.zeros(4, "f4")])
def test_an_array_that_the_script_has_changed_is_not_swapped_in_silence(tmp_path, fresh):
    run(tmp_path, {"state": {"u": np.ones(4)}}, 1)
    for total in (2, 3):
        (warning,) = run(tmp_path, {"state": {"u": fresh.copy()}}, total)
        assert "state/u" in warning and "float64[4]" in warning


@pytest.mark.parametrize("first", [np.zeros(0), None, np.zeros(2)])
def test_placeholders_and_arrays_that_the_run_rebinds_are_replaced_quietly(tmp_path, first):
    for total in (1, 2, 3):
        state = {"u": first}
        assert not run(tmp_path, {"state": state}, total, lambda step, state=state: state.update(u=np.ones(4 + step)))
    assert state["u"].shape == (7,)
