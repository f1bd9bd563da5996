import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import mpu
from tests.ranks import on_ranks


def _mask(rows, features, p=0.5, first_row=0, first_feature=0, key=1):
    keys = mpu.index_keys(torch.tensor(key), rows, first_row)
    return mpu.keyed_dropout(torch.ones(rows, features), p, keys, first_feature)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(0, 15), st.integers(1, 16), st.integers(0, 15), st.integers(1, 16))
def test_a_mask_element_depends_on_its_global_index_alone(top, rows, left, features):
    part = _mask(rows, features, first_row=top, first_feature=left)
    assert torch.equal(part, _mask(32, 32)[top : top + rows, left : left + features])


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_masks_look_like_independent_draws(p):
    values = _mask(1000, 1000, p)
    assert_close(values.unique(), torch.tensor([0, 1 / (1 - p)]))
    noise = ((values > 0).double() - (1 - p)) / (p * (1 - p)) ** 0.5
    other = ((_mask(1000, 1000, p, key=2) > 0).double() - (1 - p)) / (p * (1 - p)) ** 0.5
    corners = (
        noise[1:, 1:] * noise[1:, :-1] * noise[:-1, 1:] * noise[:-1, :-1]
    )  # A plain xor would fail this.
    for products in (noise, noise * other, noise[1:] * noise[:-1], noise[:, 1:] * noise[:, :-1], corners):
        assert abs(products.mean()) < 0.004
    for matrix in (noise, noise.t()):
        correlations = (matrix @ matrix.t() / 1000).fill_diagonal_(0)
        assert correlations.std() == pytest.approx(1000**-0.5, rel=0.03)
        assert correlations.abs().max() < 0.25


def test_dropout_passes_gradients_through_its_mask():
    x = torch.randn(7, 33, requires_grad=True)
    y = mpu.keyed_dropout(x, 0.3, mpu.index_keys(torch.tensor(1), 7))
    y.backward(torch.full_like(x, 2))
    assert_close((y, x.grad), (x * _mask(7, 33, 0.3), 2 * _mask(7, 33, 0.3)))


@pytest.mark.slow
def test_compiling_changes_no_mask():
    def drop(x, keys):
        return mpu.keyed_dropout(x, 0.5, mpu.index_keys(mpu.index_keys(mpu.fold_keys(keys, 1), 4), 16))

    x, keys = torch.ones(8, 4, 16, 3), mpu.index_keys(torch.tensor(5), 8)
    assert torch.equal(torch.compile(drop, fullgraph=True)(x, keys), drop(x, keys))


def test_off_the_cpu_the_compiler_sees_all_of_the_hash_but_its_tables():
    def drop(x, keys):
        return mpu.keyed_dropout(x, 0.5, mpu.index_keys(mpu.fold_keys(keys, 1), 4))

    graphs, keys = [], torch.zeros(8, dtype=torch.int64, device="meta")
    compiled = torch.compile(drop, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(torch.ones(8, 4, 3, device="meta"), keys)
    opaque = [str(node.target) for node in graphs[0].graph.nodes if str(node.target).startswith("mpu.")]
    assert opaque == ["mpu.index_words.default"] * 2


def test_keyed_weights_are_normal_and_the_same_for_any_cut():
    shape, whole = (700, 1000), torch.empty(700, 1000)
    mpu.keyed_normal_(whole, mpu.Box.whole("w", shape), seed=3, std=0.5)
    assert (whole.mean().item(), whole.std().item()) == pytest.approx((0, 0.5), abs=0.002)
    assert len(whole.unique(dim=0)) == 700
    box, local = mpu.Box("w", shape, (250, 10), (300, 20), (1, 0)), torch.zeros(302, 20)
    mpu.keyed_normal_(local, box, seed=3, std=0.5)
    assert torch.equal(local[1:-1], whole[250:550, 10:30])
    assert not local[[0, -1]].any()


def _streams():
    mpu.model_parallel_cuda_manual_seed(7)
    tracker = mpu.get_cuda_rng_tracker()
    before = torch.rand(2)
    states = tracker.get_states()
    with tracker.fork():
        inside = torch.rand(2)
    with tracker.fork():
        assert not torch.equal(torch.rand(2), inside)
    outside = torch.cat([before, torch.rand(2)])
    tracker.set_states(states)
    with tracker.fork():
        assert torch.equal(torch.rand(2), inside)
    torch.manual_seed(7 + 2718 + mpu.get_model_parallel_rank())
    assert torch.equal(torch.rand(2), inside)
    torch.manual_seed(7)
    assert torch.equal(torch.cat([torch.rand(2), torch.rand(2)]), outside)
    with pytest.raises(ValueError, match="exists already"):
        tracker.add("model-parallel-rng", 1)
    with pytest.raises(ValueError, match="no random stream 'x'"), tracker.fork("x"):
        pass


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_fork_draws_from_its_own_stream(on_any_ranks, ranks):
    on_any_ranks(ranks, _streams)


class _UsersBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = mpu.ColumnParallelLinear(8, 16, gather_output=False)
        self.down = mpu.RowParallelLinear(16, 8, input_is_parallel=True)

    def forward(self, x):
        with mpu.get_rng_tracker().fork():
            inner = F.dropout(self.up(x), 0.5)
        return x + F.dropout(self.down(inner), 0.5)


def _recompute(partition):
    def three_steps(call):
        mpu.model_parallel_seed(5)
        block = _UsersBlock()
        for _ in range(3):
            call(block, call(block, torch.randn(4, 8))).square().sum().backward()
        return [p.grad for p in block.parameters()], mpu.get_rng_state(), mpu.get_rng_tracker().get_states()

    mpu.partition_activations_in_checkpoint(partition)
    try:
        assert_close(three_steps(mpu.checkpoint), three_steps(lambda block, x: block(x)), rtol=0, atol=0)
    finally:
        mpu.partition_activations_in_checkpoint(False)


@pytest.mark.parametrize("partition", [False, True])
def test_recomputation_replays_every_generator(on_any_ranks, partition):
    on_any_ranks(2, _recompute, partition)


def _input_outlives_forward(partition):
    mpu.partition_activations_in_checkpoint(partition)
    x = torch.randn(4, 8, requires_grad=True) + 1
    storage = weakref.ref(x.untyped_storage())
    y = mpu.checkpoint(torch.sin, x)
    del x
    kept = storage() is not None
    y.sum().backward()
    mpu.partition_activations_in_checkpoint(False)
    return kept


@pytest.mark.parametrize("partition", [False, True])
def test_partitioning_frees_the_whole_activation(partition):
    assert on_ranks(2, _input_outlives_forward, partition, tensor=2) == [not partition] * 2
