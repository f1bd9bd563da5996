"""Decoding on a static KV cache as a CUDA graph, against full passes with no cache. The CPU emulates the graphs."""

import itertools
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from megalm.inference import Draft, Sampling, decode_steps, decoding, stepper
from megalm.nn import kv_cache
from megalm.nn.kv_cache import KVCache
from tests import cuda_emulation, ranks
from tests.models import MANY_OPTIONS, VARIANTS, language_model, random_model, random_tokens

OTHER_SCHEMES = ("xpos", "rotary_pairs", "alibi_learned", "buckets", "relative_capped")
# Experts in fp32 read their sizes on the host, so they are never captured.
NOT_CAPTURED = ("wait_k", "mixed_wait_k", "experts", "expert_hidden", "capacity_factor")
DECODER_OPTIONS = {key: value for key, value in MANY_OPTIONS["model"].items() if key not in NOT_CAPTURED}
MODELS = {
    **VARIANTS,
    **{name: {"positions": name} for name in OTHER_SCHEMES},
    "gqa with a bias for each head": {"positions": "alibi", "kv_heads": 2, "prompts": 2},
    "many options": DECODER_OPTIONS,
}
EAGER = 1 + stepper._EAGER_STEPS  # The prompt's pass, and the steps before the warm-up.


@contextmanager
def _real_graphs():
    record = SimpleNamespace(captures=0, replays=0)

    class Counted(torch.cuda.CUDAGraph):
        def capture_begin(self, *args, **kwargs):
            record.captures += 1
            super().capture_begin(*args, **kwargs)

        def replay(self):
            record.replays += 1
            super().replay()

    with mock.patch("torch.cuda.CUDAGraph", Counted):
        yield record


def _with_graphs(body, *args):
    """`body(device, counts, *args)`. Returns the warnings of the fast paths that were given up."""
    device = ranks.device()
    with (
        _real_graphs() if device.type == "cuda" else cuda_emulation.cuda_graphs() as graphs,
        mock.patch("mpu.fast_paths._log") as log,
    ):
        body(device, graphs, *args)
    return [call.args[0] % call.args[1:] for call in log.warning.call_args_list]


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def with_graphs(request):
    """`_with_graphs` in this process, and again on a rank that sees a GPU."""

    def on_a_gpu(body, *args):
        (warnings,) = ranks.on_ranks(1, _with_graphs, body, *args, tensor=1, backend="nccl")
        if warnings:  # No later test should inherit a process in which a capture has failed.
            ranks.stop_workers()
        return warnings

    return on_a_gpu if request.param == "cuda" else _with_graphs


def _decode(model, lengths, limits, window=None, max_new_tokens=None, tolerance=2e-4):
    """Sample `limits` tokens after prompts of `lengths`, and compare all logits with those of full passes.

    Returns the number of steps at which some row's context was cut.
    """
    device, prompts = next(model.parameters()).device, random_tokens(len(lengths), max(lengths)).tolist()
    drafts = [Draft(prompts[row][:length], key=row) for row, length in enumerate(lengths)]
    sampling = Sampling(max_new_tokens or max(limits), temperature=5)
    found, cuts = {}, set()
    with mock.patch.object(decoding, "choose", wraps=decoding.choose) as choose:
        for step, live in enumerate(decode_steps(model, drafts, sampling, device, window=window)):
            for draft, logits in zip(live, choose.call_args.args[0], strict=True):
                if draft.forgotten and (draft, draft.forgotten) not in found:
                    cuts.add(step)
                context, steps = found.setdefault((draft, draft.forgotten), ([], []))
                context[:] = draft.context[:-1]
                steps.append(logits)
                draft.done = len(draft.new) >= limits[draft.key]
    assert [len(draft.new) for draft in drafts] == limits
    for context, steps in found.values():
        with torch.no_grad():
            expected = model(torch.tensor([context], device=device))[0, -len(steps) :]
        assert_close(torch.stack(steps), expected.float(), atol=tolerance, rtol=tolerance)
    return len(cuts)


def _ragged_batch(device, graphs, name):
    model = random_model(**MODELS[name]).to(device)
    # Rows finish before the capture, during the check, as another is cut, and with the longest context.
    cuts = _decode(model, [3, 5, 2, 9, 1, 4], [4, 11, 16, 27, 44, 44], None if name == "relative" else 24)
    assert cuts or name == "relative"
    assert (graphs.captures, graphs.replays) == (1, 44 - EAGER - 1 - cuts)


@pytest.mark.parametrize("name", MODELS)
def test_one_graph_serves_padded_rows_that_finish_early_and_outgrow_the_window(with_graphs, name):
    assert not with_graphs(_ragged_batch, name)


def _long_dead_row(device, graphs):
    assert not _decode(random_model(max_positions=48).to(device), [30, 2], [15, 45], window=48)
    assert graphs.captures == 1


def test_a_dead_row_never_runs_past_the_position_table(with_graphs):
    assert not with_graphs(_long_dead_row)


def _growing(device, graphs, keys, shapes):
    with (
        mock.patch.object(stepper, "_CAPACITY_MULTIPLE", 32),
        mock.patch.object(kv_cache, "_Ring", wraps=kv_cache._Ring) as ring,
    ):
        _decode(random_model(**keys).to(device), [9, 2, 4], [20, 90, 90], max_new_tokens=10**9)
    assert [call.args[:2] for call in ring.call_args_list] == shapes  # The batch size and the capacity.
    assert (graphs.captures, graphs.replays) == (len(shapes), 90 - EAGER - len(shapes))


def test_the_capacity_follows_the_text_and_not_max_new_tokens(with_graphs):
    assert not with_graphs(_growing, {"positions": "alibi"}, [(3, 32), (2, 64), (2, 128)])
    assert not with_graphs(_growing, VARIANTS["relative"] | {"attention_span": 70}, [(3, 32), (2, 80)])


def _tiny_window(device, graphs, window):
    _decode(random_model().to(device), [1, 1], [50, 60], window)
    assert graphs.captures == (window > 1)


@pytest.mark.parametrize("window", [1, 2, 3])
def test_a_window_so_small_that_a_context_is_one_token(with_graphs, window):
    assert not with_graphs(_tiny_window, window)


def _in_bf16(device, graphs):
    _decode(random_model(**VARIANTS["llama"]).to(device, torch.bfloat16), [3, 5], [44, 44], tolerance=0.5)
    assert graphs.captures == 1


def test_bf16_passes_the_check(with_graphs):
    assert not with_graphs(_in_bf16)


def _two_batches(device, graphs):
    model = random_model(positions="rotary").to(device)
    for checks in (stepper._CHECKED_STEPS, 0):
        with mock.patch.object(stepper, "_relative_error", wraps=stepper._relative_error) as compare:
            _decode(model, [3, 5], [15, 15], max_new_tokens=100)
        assert compare.call_count == checks
    assert graphs.captures == 2


def test_a_model_is_checked_once(with_graphs):
    assert not with_graphs(_two_batches)


def _with_a_fault(device, graphs, fault, replays):
    model, advance, counter = (
        random_model().to(device),
        kv_cache._Ring.advance,
        itertools.count(3 + EAGER - 1),
    )

    def faulty(ring, span):
        positions, mask = advance(ring, span)
        position = next(counter) if fault == "Python counter" else int(positions)
        return torch.full_like(positions, position), mask

    with mock.patch.object(kv_cache._Ring, "advance", faulty):
        for _ in range(2):
            _decode(model, [3], [44], window=24)
    assert (graphs.captures, graphs.replays) == (1, replays)


@pytest.mark.parametrize(
    ("fault", "replays", "cause"), [("Python counter", 2, "its logits differ"), ("host wait", 0, "Error")]
)
def test_a_planted_fault_is_reported_once_and_changes_no_logit(with_graphs, fault, replays, cause):
    (warning,) = with_graphs(_with_a_fault, fault, replays)
    assert "without CUDA graphs for decoding" in warning and cause in warning


def _out_of_memory(device, graphs):
    with mock.patch.object(kv_cache.LayerCache, "allocate_like", side_effect=torch.OutOfMemoryError):
        _decode(random_model().to(device), [3, 5], [44, 20], window=24)
    assert not graphs.captures


def test_a_batch_too_large_for_the_check_runs_eagerly(with_graphs):
    assert not with_graphs(_out_of_memory)


def _short_texts(device, graphs):
    model = random_model().to(device)
    _decode(model, [3], [EAGER + stepper._STEPS_TO_PAY - 1], window=24)
    _decode(model, [3], [EAGER], window=24, max_new_tokens=1000)
    assert not graphs.captures


def test_short_texts_are_not_captured(with_graphs):
    assert not with_graphs(_short_texts)


def test_what_a_replay_would_skip_rules_out_a_capture():
    cpu = torch.device("cpu")
    assert not stepper._is_capturable(random_model(), cpu)
    with cuda_emulation.cuda_graphs():
        assert stepper._is_capturable(plain := random_model(), cpu)
        hooked, staged, exchanging = random_model(), random_model(), random_model()
        hooked.blocks[1].register_forward_pre_hook(lambda *_: None)
        staged.stages, exchanging.is_expert_parallel = [range(1), range(1, 2)], True
        for model in (hooked, staged, exchanging, random_model().train(), torch.nn.Sequential().eval()):
            assert not stepper._is_capturable(model, cpu)
        with torch.autocast("cpu"):
            assert not stepper._is_capturable(plain, cpu)
        with mock.patch("mpu.get_model_parallel_world_size", lambda: 2):
            assert not stepper._is_capturable(plain, cpu)


def test_generate_and_interleaved_streams_write_the_eager_text():
    model, settings = language_model(), {"max_new_tokens": 50, "seed": 3, "repetition_penalty": 1.2}
    prompts = ["a", "some prompt"]
    expected = model.generate(prompts, **settings)
    with cuda_emulation.cuda_graphs() as graphs:
        streams = [model.stream(prompt, number=number, **settings) for number, prompt in enumerate(prompts)]
        pieces = zip(*itertools.zip_longest(*streams, fillvalue=""), strict=True)
        assert ["".join(own) for own in pieces] == expected
        assert model.generate(prompts, **settings) == expected
    assert graphs.captures == 3


def test_a_static_cache_refuses_several_tokens():
    model, cache = random_model().requires_grad_(False), KVCache(2)
    model(random_tokens(1, 3), cache=cache)
    with pytest.raises(ValueError, match="one token at a time"):
        model(random_tokens(1, 2), cache=cache.to_static(16))
