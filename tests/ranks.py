"""Runs a test body on real ranks. The processes are reused, since starting one costs more than most tests."""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from functools import cache
from multiprocessing.connection import wait
from pickle import dumps, loads

import psutil
import pytest
import torch
import torch.distributed as dist

import mpu
from tests import forks

_TIMEOUT_SECONDS = 400
_MAX_IDLE_THREADS = 50
_workers = {"gloo": [], "nccl": [], "interpreter": []}  # The last is gloo, with Triton's kernels interpreted.


def on_ranks(count, body, *args, tensor=None, backend="gloo"):
    """`body(*args)` of each of `count` ranks. With `tensor`, mpu's groups of that size exist already."""
    if backend == "nccl" and not gpus():
        pytest.skip("needs a GPU")
    pool = _workers[backend]
    pool.extend(_start(backend, rank) for rank in range(len(pool), count))
    pipes = [pipe for _, pipe in pool[:count]]
    with tempfile.TemporaryDirectory() as folder:
        try:
            for pipe in pipes:
                pipe.send_bytes(dumps((f"{folder}/store", count, tensor, body, args)))
            return _collect(pipes)
        except BaseException:  # The other ranks may be waiting for the one that failed.
            stop_workers()
            raise


def gpus():
    return int(os.environ["MEGALM_TEST_GPUS"])


def device():
    """Of the rank that calls it."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def on_device(body, *args):
    with device():
        return body(*args)


def stop_workers():
    for pool in _workers.values():
        while pool:
            process, _ = pool.pop()
            process.kill()
            process.join()


def stop_workers_that_leak():
    """FSDP and DeepSpeed hold on to process groups, whose threads each wake up a hundred times a second."""
    processes = [psutil.Process(process.pid) for process, _ in _workers["gloo"] if process.is_alive()]
    if sum(process.num_threads() for process in processes) > _MAX_IDLE_THREADS:
        stop_workers()


def _collect(pipes):
    results, deadline = {}, time.monotonic() + _TIMEOUT_SECONDS
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        ready = wait(waiting, max(0, deadline - time.monotonic()))
        assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} did not finish"
        for pipe in ready:
            passed, results[pipe] = loads(pipe.recv_bytes())
            if not passed:
                pytest.fail(f"Rank {pipes.index(pipe)} failed:\n{results[pipe]}", pytrace=False)
    return [results[pipe] for pipe in pipes]


def _start(backend, rank):
    context = forks.SERVER if backend == "gloo" else multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, backend, rank), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _reset_deepspeed():
    """It numbers modules and parameters by the process, and ranks with unlike pasts would disagree."""
    if zero := sys.modules.get("deepspeed.runtime.zero.parameter_offload"):
        zero.DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__[0][0] = 0
        zero.Init.param_id = 0


def _ask_for_the_cpu_once():
    """DeepSpeed's CPU Adam asks in each run, and every answer takes two processes and a second."""
    if cpuinfo := sys.modules.get("cpuinfo"):
        cpuinfo.get_cpu_info = cache(cpuinfo.get_cpu_info)


def _serve(pipe, backend, rank):
    torch.set_num_threads(1)
    gc.freeze()  # DeepSpeed collects garbage often, and would walk all that was imported.
    _ask_for_the_cpu_once()
    if backend == "nccl":
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["MEGALM_TEST_VISIBLE_GPUS"]
        torch.cuda.set_device(rank % gpus())
        # NCCL refuses two ranks on one GPU of one host. Ranks beyond the GPUs pass for other hosts, on loopback.
        os.environ.update(NCCL_HOSTID=f"test-host-{rank // gpus()}", NCCL_IB_DISABLE="1")
    elif backend == "interpreter":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, when it is imported.
    while True:
        message = pipe.recv_bytes()
        try:
            store, count, tensor, body, args = loads(message)
            names = "cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo"
            dist.init_process_group(names, store=dist.FileStore(store, count), rank=rank, world_size=count)
            if tensor:
                mpu.initialize_model_parallel(tensor)
            torch.manual_seed(0)
            _reset_deepspeed()
            outcome = dumps((True, body(*args)))
            dist.all_reduce(torch.zeros(1))  # No rank may hang up on one that is still reading.
            mpu.destroy_model_parallel()
            dist.destroy_process_group()
        except BaseException:
            outcome = dumps((False, traceback.format_exc()))
        pipe.send_bytes(outcome)
