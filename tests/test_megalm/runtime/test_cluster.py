"""Jobs across hosts, over real ssh, and under torchrun, Slurm and OpenMPI."""

import getpass
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from tests.hosts import SSH_PORT, Hosts, program
from tests.jobs import MEGALM, Job, wait_until, write_config
from tests.runs import assert_same_run, by_default, curve, run, saved_steps
from tests.shared_data import REPO

pytestmark = pytest.mark.slow

LONG = {"steps": 10**6, "save_every": 5, "eval_every": 0}
HOST_TIMEOUT = 4
ON_A_NETWORK = {"GLOO_SOCKET_IFNAME": None, "MEGALM_HOST_TIMEOUT": str(HOST_TIMEOUT)}

# The ranks keep talking while they wait, as they do in training.
HOLD = """
import os, sys, time
import megalm
from megalm.runtime.errors import UserError
from megalm.training import Callback
@megalm.register("callback", "hold")
class Hold(Callback):
    def after_step(self, loop, result):
        world = loop.world
        if loop.progress.step != {holds}.get(world.size):
            return
        saved = f"{{os.path.dirname({go!r})}}/run/checkpoints/step_{{loop.progress.step // 3 * 3:08d}}"
        while not world.first(lambda: os.path.exists(saved)):
            time.sleep(0.05)
        if world.rank == 0:
            print(f"Holding {{world.size}} ranks", file=sys.stderr, flush=True)
        while not world.first(lambda: os.path.exists({go!r})):
            time.sleep(0.05)
        if os.path.isdir({go!r}):
            raise UserError("The hold went wrong.")
"""


@pytest.fixture
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts")) as made:
        yield made


@pytest.fixture
def forking_hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts"), count=3, fork=True) as made:
        yield made


def _over_ssh(hosts, folder, *arguments, slots=(1, 1)):
    """The launcher runs on the last host, which is in the hostfile only if `slots` reaches that far."""
    lines = [
        f"{getpass.getuser()}@{address} slots={count}"
        for address, count in zip(hosts.addresses, slots, strict=False)
    ]
    (folder / "hosts").write_text("\r\n\r\n".join(["# The hosts", *lines]))
    launching = ["--hostfile", folder / "hosts", "--ssh", f"ssh -F {hosts.ssh_config}"]
    python = hosts.python_on(len(hosts.addresses) - 1)
    return Job(folder, *python, "-m", "megalm", *arguments, *launching, env=ON_A_NETWORK)


def _train_held(folder, holds, **sections):
    """The arguments of a run that waits at step `holds[N]` while it has N ranks, until the file `go` exists."""
    (folder / "hold.py").write_text(HOLD.format(holds=holds, go=str(folder / "go")))
    config = write_config(folder, run={"lock_timeout": 0.1}, train={"save_every": 3}, **sections)
    return ["train", config, "run.callbacks.hold={}", "--import", folder / "hold.py"]


def _errors(job):
    return [line for line in job.log.splitlines() if line.startswith("megalm: ")]


def _assert_no_ranks_are_left(hosts):
    wait_until(lambda: not any(map(hosts.ranks, range(len(hosts.addresses)))), 40)


def test_the_job_goes_on_without_a_first_host_that_is_cut_off(forking_hosts, reference, tmp_path):
    hosts = forking_hosts
    arguments = _train_held(tmp_path, {4: 5, 2: 11}, parallel={"tensor": 2, "backend": "fsdp"})
    with _over_ssh(hosts, tmp_path, *arguments, slots=(1, 1, 2)) as job:
        job.wait_for("Holding 4 ranks")
        # Its agent and its rank 0 are stopped for a while, and so keep the run's lock beyond run.lock_timeout.
        hosts.cut_off(0)
        hosts.kill(hosts.processes(0), signal.SIGSTOP)
        job.wait_for("Going on with 2 of 3 ranks")
        wait_until(lambda: hosts.ranks(1) and hosts.ranks(2))
        time.sleep(1)
        assert "Resuming" not in job.log
        hosts.kill(hosts.processes(0), signal.SIGCONT)
        job.wait_for("Holding 2 ranks")
        assert not hosts.ranks(0)
        job.process.send_signal(signal.SIGTERM)
        time.sleep(0.5)  # For the signal to reach the ranks.
        (tmp_path / "go").touch()
        assert job.wait() == 75, job.log
    assert f"Lost {getpass.getuser()}@{hosts.addresses[0]} (ranks 0 to 0)" in job.log
    assert re.findall(r"tensor 2 x data \d", job.log) == ["tensor 2 x data 2", "tensor 2 x data 1"]
    _assert_no_ranks_are_left(hosts)
    run(job.run_dir)
    assert_same_run(job.run_dir, reference)


def test_the_job_goes_on_as_hosts_die_down_to_the_floor(forking_hosts, reference, tmp_path):
    hosts = forking_hosts
    arguments = _train_held(tmp_path, {4: 5, 3: 11})
    with _over_ssh(hosts, tmp_path, *arguments, "--min-ranks=3", slots=(2, 1, 1)) as job:
        for host, ranks in ((1, 4), (0, 3)):
            job.wait_for(f"Holding {ranks} ranks")
            hosts.kill(hosts.processes(host))
        assert job.wait() == 1
    assert job.log.count("Going on") == job.log.count("Going on with the 3 rank(s) that are left") == 1
    assert hosts.addresses[0] in _errors(job)[-1]
    assert "could go on with 1 rank(s), but --min-ranks is 3" in _errors(job)[-1]
    _assert_no_ranks_are_left(hosts)
    assert saved_steps(job.run_dir)[-1] == 9
    run(job.run_dir)
    assert_same_run(job.run_dir, reference)


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("a dead rank", 1, "Rank 1 "),
        ("a mistake", 2, "The hold went wrong."),
        ("a divergence", 1, "The run diverged"),
        ("too few ranks", 1, "The 1 rank(s) that are left are too few"),
    ],
)
def test_the_job_ends_with_one_message(forking_hosts, tmp_path, fault, status, words):
    hosts = forking_hosts
    sections = {
        "a divergence": {"optim": {"lr": 1e30}, "guard": {"max_rollbacks": 0}},
        "too few ranks": {"parallel": {"tensor": 2}},
    }
    with _over_ssh(hosts, tmp_path, *_train_held(tmp_path, {2: 5}, **sections.get(fault, {}))) as job:
        if fault != "a divergence":
            job.wait_for("Holding 2 ranks")
        if fault == "a dead rank":
            hosts.kill(hosts.ranks(1))
        elif fault == "a mistake":
            (tmp_path / "go").mkdir()
        elif fault == "too few ranks":
            hosts.kill(hosts.processes(0))
        assert job.wait() == status, job.log
    (message,) = _errors(job)
    assert words in message
    assert "Going on" not in job.log and "Traceback" not in job.log
    assert ("Lost" in job.log) == (fault == "too few ranks")
    assert saved_steps(job.run_dir) == ([] if fault == "a divergence" else [3])
    _assert_no_ranks_are_left(hosts)


# The host that is lost, and whether it is cut off or dies.
LOSSES = {
    "the first is cut off": (0, True),
    "the first dies": (0, False),
    "the second is cut off": (1, True),
    "the second dies": (1, False),
}


@pytest.mark.parametrize("loss", by_default(LOSSES, "the first is cut off"))
def test_elastic_torchrun_goes_on_with_a_spare_rank(forking_hosts, reference, tmp_path, loss):
    hosts, (lost, is_cut_off) = forking_hosts, LOSSES[loss]
    arguments = _train_held(tmp_path, {4: 5}, parallel={"tensor": 2})
    timeouts = f"last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt={HOST_TIMEOUT}"
    env = {**ON_A_NETWORK, "PET_NNODES": "2:3", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(lost == 0))}

    def torchrun(host, ranks):
        options = [
            *("--max-restarts=1", f"--nproc-per-node={ranks}", f"--local-addr={hosts.addresses[host]}"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={hosts.addresses[2]}:29400"),
            f"--rdzv-conf=is_host={int(host == 2)},{timeouts}",
        ]
        command = [*hosts.python_on(host), "-m", "torch.distributed.run", *options]
        return Job(tmp_path, *command, "-m", "megalm", *arguments, env=env)

    with ExitStack() as jobs:
        last = jobs.enter_context(torchrun(2, 2))
        wait_until(
            lambda: hosts.listens(2, 29400)
        )  # A host that came too early would back off, and join late.
        first, second = (jobs.enter_context(torchrun(host, 1)) for host in (0, 1))
        first.wait_for("Holding 4 ranks")
        if is_cut_off:
            hosts.cut_off(lost)
        else:
            hosts.kill(hosts.processes(lost))
        survivor = first if lost else second
        assert (survivor.wait(), last.wait()) == (0, 0), survivor.log + last.log
        _assert_no_ranks_are_left(hosts)
    if is_cut_off:  # Each side of the cut notices, and so no rank waits for run.hang_timeout.
        assert "node1 has not heard from the job's first host" in second.log
        assert "Lost the host of rank 1 (process" in first.log
    assert ("cannot go on without node0" in first.log) == (lost == 1)
    assert "Going on with 2 of 3 ranks" in survivor.log
    assert_same_run(first.run_dir, reference)


def test_the_deepspeed_launcher_trains_on_two_hosts(hosts, reference, tmp_path):
    program("pdsh")
    (tmp_path / "hosts").write_text(
        "".join(f"{address} slots=1  # a comment\r\n" for address in hosts.addresses)
    )
    config = write_config(tmp_path, data={"cache_dir": os.environ["MEGALM_CACHE"]})
    script = [
        "bash",
        REPO / "scripts/pretrain_gpt2_deepspeed.sh",
        tmp_path / "hosts",
        config,
        "parallel.zero=3",
    ]
    env = {
        "PYTHON": sys.executable,
        "SSH_PORT": str(SSH_PORT),
        "PDSH_SSH_ARGS_APPEND": f"-F {hosts.ssh_config}",
    }
    with Job(tmp_path, *hosts.on(0), *script, env=env) as job:
        assert job.wait(300) == 0, job.log
    assert "tensor 1 x data 2, deepspeed" in job.log
    assert_same_run(job.run_dir, reference)


def test_doctor_sees_both_hosts_and_a_missing_path(forking_hosts, tmp_path):
    arguments = ["doctor", "--quick", "--path", tmp_path, "--path", tmp_path / "absent"]
    with _over_ssh(forking_hosts, tmp_path, *arguments) as job:
        assert job.wait() == 1, job.log
    # The log mixes stdout with stderr, whose lines may arrive in the middle of the JSON.
    findings = json.loads("\n".join(line for line in job.log.splitlines() if line[:1] in "{ }"))
    assert [(host["host"], host["ranks"]) for host in findings["hosts"]] == [("node0", [0]), ("node1", [1])]
    assert findings["problems"] == [f"node{n} cannot read {tmp_path / 'absent'}." for n in (0, 1)]
    assert findings["all_reduce"][-1]["bus_gb_per_s"] > 0


TRAINER = """
import json, socket, sys, torch
from megalm import Trainer
class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).mean()}
folder = sys.argv[1]
trainer = Trainer(
    env_type="pytorchDDP", hostfile=folder + "/hosts", num_nodes=2, num_gpus=1, batch_size=1, epochs=1,
    save_dir=folder + "/run", tensorboard_dir=None,
)
model = Model(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
trainer.train(
    model, torch.optim.SGD(model.parameters(), 1.0), train_dataset=[{"x": torch.tensor([x])} for x in (0.25, 0.75)]
)
with open(f"{folder}/{trainer.rank}.json", "x") as file:
    json.dump([socket.gethostname(), model.weight.item()], file)
torch.distributed.barrier()
sys.exit(7 * trainer.rank)
"""


def test_a_trainer_script_launches_itself_on_two_hosts(hosts, tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    (tmp_path / "hosts").write_text("".join(f"{address} slots=1\n" for address in hosts.addresses))
    (tmp_path / "ssh").write_text(f'#!/bin/sh\nexec {program("ssh")} -F {hosts.ssh_config} "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": None}
    with Job(tmp_path, *hosts.on(0), sys.executable, tmp_path / "train.py", tmp_path, env=env) as job:
        assert job.wait() == 7, job.log
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert seen == [["node0", -0.5], ["node1", -0.5]]


def test_under_mpirun(hosts, reference, tmp_path):
    mpirun = [program("mpirun"), "--allow-run-as-root", "--oversubscribe", "-np", 2]
    with Job(
        tmp_path,
        *hosts.on(0),
        *mpirun,
        *MEGALM,
        "train",
        write_config(tmp_path),
        "parallel={tensor: 2, backend: deepspeed}",
    ) as job:
        assert job.wait() == 0, job.log
    assert job.log.count("step 20/20 | loss") == 1
    assert_same_run(job.run_dir, reference)


@pytest.fixture
def slurm(hosts):
    """Runs a command of a Slurm cluster whose one node is node0."""
    folder, address, user = hosts.folder, hosts.addresses[0], getpass.getuser()
    (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost=node0({address})
SlurmUser={user}
AuthType=auth/none
CredType=cred/none
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName=node0 NodeAddr={address} CPUs=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PartitionName=all Nodes=node0 Default=YES State=UP GraceTime=60
PartitionName=urgent Nodes=node0 State=UP PriorityTier=9
""")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # It uses none, and would look for one.
    env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf"), "PYTHON": sys.executable}
    for daemon in ("slurmctld", "slurmd"):
        hosts.serve(0, program(daemon), "-D", env=env)

    def call(name, *arguments):
        command = [*hosts.on(0), program(name), *map(str, arguments)]
        return subprocess.run(
            command, env=env, cwd=REPO, stdout=subprocess.PIPE, text=True, timeout=60
        ).stdout.strip()

    wait_until(lambda: time.sleep(0.3) or call("sinfo", "-h", "-p", "all", "-o", "%T") == "idle", 30)
    return call


def test_the_sbatch_script_saves_on_the_signal_and_requeues_but_not_when_cancelled(slurm, tmp_path):
    log, config = tmp_path / "log", write_config(tmp_path, train={**LONG, "save_every": 0})
    log.touch()
    job = slurm(
        "sbatch", "--parsable", "--ntasks=2", f"--output={log}", "scripts/pretrain_gpt2.sbatch", config
    )

    def wait_for_state(state):
        wait_until(
            lambda: time.sleep(0.3) or slurm("squeue", "-h", "-t", "all", "-j", job, "-o", "%T") == state, 60
        )

    wait_until(lambda: "step 3/" in log.read_text(), 60)
    warning = ("scancel", "--batch", "--signal=USR1", job)
    pre_emption = ("sbatch", "--partition=urgent", "--ntasks=2", "--output=/dev/null", "--wrap=true")
    causes = by_default({"warning": warning, "pre-emption": pre_emption}, "warning")
    for cause in causes.values():
        slurm(*cause)
        wait_for_state("PENDING")
        step = f"step {saved_steps(tmp_path / 'run')[-1] + 2}/"
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")  # Slurm would wait two minutes.
        wait_until(lambda step=step: step in log.read_text(), 90)
    slurm("scancel", job)
    wait_for_state("CANCELLED")
    assert log.read_text().count("Requeueing") == log.read_text().count("Resuming from") == len(causes)
    assert "tensor 1 x data 2" in log.read_text()
    assert curve(tmp_path / "run", "step") == list(range(1, saved_steps(tmp_path / "run")[-1] + 1))
