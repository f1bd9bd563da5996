"""What a job's process groups cost, when they are made, and how a failing rank leaves them."""

import os
import subprocess
import sys
from contextlib import closing
from unittest import mock

import pytest
import torch.distributed as dist

import mpu
from megalm.parallel import process_groups
from megalm.runtime.errors import UserError
from megalm.runtime.world import World
from megalm.training.run import train
from tests.ranks import on_ranks
from tests.runs import At, tiny


def _steps_at_which_groups_are_made(config):
    now, made, new_group = [0], [], dist.distributed_c10d._new_process_group_helper

    def record(*args, **kwargs):
        made.append(now[0])
        return new_group(*args, **kwargs)

    with mock.patch.object(dist.distributed_c10d, "_new_process_group_helper", record):
        train(config, callbacks=[At(range(1, 5), lambda loop: now.__setitem__(0, loop.progress.step))])
    return set(made)


def test_every_group_is_made_before_step_1(tmp_path):
    sections = {"train": {"steps": 4, "save_every": 2}, "model": {"train_only": ["blocks"]}}
    config = tiny(tmp_path, parallel={"pipeline": 2}, **sections)
    assert on_ranks(2, _steps_at_which_groups_are_made, config) == [{0}] * 2


def _warmed_groups():
    with (
        closing(World()) as world,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        with process_groups(world, "ddp", 2, pipeline_size=2):
            groups = [call.kwargs["group"] for call in all_reduce.call_args_list]
            ranks = [dist.get_process_group_ranks(group) for group in groups]
            world.gather(None)
        return ranks


def test_each_group_has_a_collective_before_the_model_is_built():
    assert on_ranks(4, _warmed_groups)[0] == [[0, 1, 2, 3], [0, 1], [0, 2]]


def _fail_then_go_on():
    with closing(World()) as world:
        with (
            mock.patch.object(dist, "destroy_process_group") as destroy,
            pytest.raises(UserError),
            process_groups(world, "ddp", 2),
        ):
            abandoned = mpu.get_model_parallel_group()
            raise UserError("foreseen")
        assert not destroy.called  # Under NCCL it would wait for the other ranks.
        world.gather(None)
        with process_groups(world, "ddp", 1):
            assert abandoned not in dist.distributed_c10d._world.pg_map
            world.gather(None)


def test_a_rank_with_an_error_waits_for_no_group_and_the_next_job_releases_them():
    on_ranks(2, _fail_then_go_on)


def _agree():
    with closing(World()) as world:
        gathered = world.gather_on_first({"rank": "x" * world.rank})

        def fail():
            if world.rank:
                raise UserError(f"of rank {world.rank}")

        with pytest.raises(UserError, match="of rank 1"):
            world.each(fail)
        return gathered, world.first(lambda: ["é", world.rank])


def test_receipts_go_to_rank_0_alone_and_its_answers_to_all():
    receipts = [{"rank": ""}, {"rank": "x"}, {"rank": "xx"}]
    assert on_ranks(3, _agree) == [(receipts, ["é", 0]), ([], ["é", 0]), ([], ["é", 0])]


_JOIN = """
import resource, torch, torch.distributed as dist
from megalm.runtime.errors import UserError
from megalm.runtime.world import join_ranks

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))
dist.init_process_group = lambda *arguments, **options: print("joined")
for device, rank in [("cpu", 0), ("cuda", 0), ("cuda", 1)]:
    try:
        join_ranks(torch.device(device), dist.HashStore(), rank, 1000)
    except UserError as error:
        print(resource.getrlimit(resource.RLIMIT_NOFILE), error)
"""


def test_the_soft_limit_on_open_files_is_raised_and_a_low_hard_limit_is_named():
    done = subprocess.run([sys.executable, "-c", _JOIN], capture_output=True, text=True, env=os.environ)
    on_cpus, beside_the_store, on_a_gpu = done.stdout.splitlines()
    assert on_cpus.startswith("(1024, 1024) Each of 1000 ranks needs about 3200 open files")
    assert beside_the_store.startswith("(1024, 1024) Rank 0 of 1000 needs about 2200 open files")
    assert on_a_gpu == "joined"
