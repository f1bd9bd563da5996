import gc
import os
import warnings
from functools import partial

import pytest
import torch

from tests import ranks

pytest.register_assert_rewrite("tests.runs", "tests.jobs", "tests.trainers")

gc.set_threshold(50_000)  # As the command does, for quicker imports.

# Only ranks under the gpu marker see GPUs, so that every other test means the same on any machine.
_GPUS = torch.cuda.device_count()
_VISIBLE = os.getenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(_GPUS))))
os.environ.setdefault("MEGALM_TEST_GPUS", str(_GPUS))  # A worker of pytest-xdist inherits both.
os.environ.setdefault("MEGALM_TEST_VISIBLE_GPUS", _VISIBLE)
os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
torch.set_num_threads(1)  # Tests run side by side, and threads that wait for a busy core spin.
# gloo's threads spin when they wake while their peer holds a lock. Under this policy they do not cut in.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ.update(OMP_NUM_THREADS="1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", AWS_EC2_METADATA_DISABLED="true")

# What `scripts/test.sh --quick` runs, in under three minutes on two cores. Each entry is the start of a test's id
# under tests/. Cases marked `slow` or `gpu` are left out.
QUICK = (
    # What the releases stored and documented, and today's docs.
    "test_released.py",
    "test_docs.py",
    # The libraries.
    "test_mpu/test_gradients.py",
    "test_mpu/test_groups.py",
    "test_mpu/test_layers.py",
    "test_mpu/test_loss.py",
    "test_mpu/test_matmul.py::test_fp8",
    "test_fp16/",
    "test_data_utils/test_blend.py",
    "test_data_utils/test_documents.py",
    "test_data_utils/test_indexed.py::test_round_trip",
    "test_data_utils/test_readers.py",
    "test_data_utils/test_seq2seq.py",
    "test_data_utils/test_tokenizers.py",
    # Each parallel axis and each backend, against one process.
    "test_megalm/parallel/test_layouts.py::test_any_layout_gives_the_one_process_run[tp2 x dp2]",
    "test_megalm/parallel/test_axes.py::test_the_table[2 tensor=2 sequence=true: ",
    "test_megalm/parallel/test_axes.py::test_the_table[2 pipeline=2: ",
    "test_megalm/parallel/test_axes.py::test_the_table[2 context=2: ",
    "test_megalm/parallel/test_axes.py::test_the_table[2 expert=2 experts=4: ",
    "test_megalm/parallel/test_overlap.py",
    "test_megalm/parallel/test_backends.py::test_each_backend_gives_the_one_process_run[adamw-1-fsdp]",
    "test_megalm/parallel/test_backends.py::test_each_backend_gives_the_one_process_run[adamw-1-zero2]",
    "test_megalm/training/test_fast_paths.py::test_replayed_micro_batches",
    "test_megalm/parallel/test_mixed_precision.py::test_no_cut_of_the_buckets_changes_the_run[muon]",
    # The config, the models and the training loop.
    "test_megalm/config/test_config.py",
    "test_megalm/models/test_model.py",
    "test_megalm/research/test_research_layers.py",
    "test_megalm/research/test_research_losses.py::test_all_terms_add_up",
    "test_megalm/optim/test_schedule.py",
    "test_megalm/training/test_step.py::test_the_loop_equals_a_plain_one",
    "test_megalm/training/test_resume.py::test_a_run_goes_on_across_layouts",
    "test_megalm/checkpoint/test_checkpoint.py::test_any_cut_loads_as_any_other",
    "test_megalm/training/test_rollback.py::test_a_non_finite_loss_is_rolled_back",
    # The commands and the front ends.
    "test_megalm/cli/test_cli.py",
    "test_megalm/runtime/test_launchers.py::test_each_launchers_variables",
    "test_megalm/convert/test_convert.py::test_a_fine_tuned_export",
    "test_megalm/inference/test_inference.py::test_greedy_text",
    "test_megalm/training/test_plan.py::test_memory_and_traffic_are_those_of_a_real_step[tensor]",
    "test_megalm/tools/test_verify.py::test_each_planted_fault_is_named",
    "test_megalm/frontends/test_pretrain_gpt2.py::test_the_printed_config",
    "test_megalm/frontends/test_pretrain_nmt.py::test_each_flag_gives_its_keys",
    "test_megalm/frontends/test_trainer.py::test_the_weights_of_a_hand_written_loop[pytorchDDP-defaults]",
    "test_megalm/frontends/experiment/test_verbs.py::test_full_step",
)


@pytest.hookimpl(tryfirst=True)  # Before -m selects by the markers.
def pytest_collection_modifyitems(config, items):
    unused = set(QUICK)
    for item in items:
        entries = {entry for entry in QUICK if item.nodeid.startswith(f"tests/{entry}")}
        if entries and not (item.get_closest_marker("slow") or item.get_closest_marker("gpu")):
            item.add_marker(pytest.mark.quick)
            unused -= entries
    if (
        unused
        and config.args_source == pytest.Config.ArgsSource.TESTPATHS
        and not config.getoption("lf", False)
    ):
        warnings.warn(
            f"These entries of QUICK in tests/conftest.py select no test: {sorted(unused)}", stacklevel=1
        )


def pytest_runtest_setup(item):
    """Skip a GPU test before it makes its reference run on the CPU."""
    if item.get_closest_marker("gpu") and not ranks.gpus():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["MEGALM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    yield
    ranks.stop_workers()


@pytest.fixture(scope="module", autouse=True)
def _collections_stay_cheap():
    """Freeze the objects imported so far, so that the `gc.collect()` between a job's phases does not scan them."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings would report their frozen objects as leaks at exit.


@pytest.fixture(scope="module", autouse=True)
def _idle_ranks_stay_cheap():
    yield
    ranks.stop_workers_that_leak()


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def on_any_ranks(request):
    """`on_ranks` on gloo and again on NCCL, with the rank's device as torch's default."""

    def run(count, body, *args, tensor=None):
        body = partial(ranks.on_device, body)
        return ranks.on_ranks(count, body, *args, tensor=tensor or count, backend=request.param)

    return run
