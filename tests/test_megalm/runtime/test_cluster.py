"""Jobs across two hosts, over real ssh, and under Slurm and OpenMPI."""

import getpass
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.hosts import SSH_PORT, Hosts, program
from tests.jobs import MEGALM, Job, wait_until, write_config
from tests.runs import assert_same_run, curve, run, saved_steps
from tests.shared_data import REPO

pytestmark = pytest.mark.slow

LONG = {"steps": 10**6, "save_every": 5, "eval_every": 0}


@pytest.fixture
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts")) as made:
        yield made


def _over_ssh(hosts, folder, *arguments, slots=(1, 1)):
    first, second = hosts.addresses
    lines = f"# Two hosts\r\n{first} slots={slots[0]}\r\n\r\n{getpass.getuser()}@{second} slots={slots[1]}"
    (folder / "hosts").write_text(lines)
    launching = ["--hostfile", folder / "hosts", "--ssh", f"ssh -F {hosts.ssh_config}"]
    return Job(folder, *hosts.on(0), *MEGALM, *arguments, *launching, env={"GLOO_SOCKET_IFNAME": None})


def _assert_no_orphans(hosts):
    wait_until(lambda: not any(hosts.processes(host, "-m") for host in (0, 1)), 40)


def _assert_resumes_on_one_host(job, folder):
    train = {**LONG, "stop_at": saved_steps(job.run_dir)[-1] + 2}
    assert run(job.run_dir, train=train).status == "stopped"
    run(folder / "unbroken", train=train)
    assert curve(job.run_dir) == pytest.approx(curve(folder / "unbroken"), rel=1e-3)


def test_our_launcher_trains_on_uneven_hosts_and_a_signal_saves(hosts, reference, tmp_path):
    config = write_config(tmp_path, parallel={"backend": "fsdp"})
    with _over_ssh(hosts, tmp_path, "train", config, slots=(1, 2)) as job:
        job.wait_for("step 2/")
        job.process.send_signal(signal.SIGTERM)
        assert job.wait() == 75, job.log
        assert "tensor 1 x data 3" in job.log
    _assert_no_orphans(hosts)
    run(job.run_dir)
    assert_same_run(job.run_dir, reference)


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


@pytest.mark.parametrize("fault", ["link", "ranks"])
def test_losing_a_host_ends_the_job_which_resumes_on_one(hosts, tmp_path, fault):
    with _over_ssh(hosts, tmp_path, "train", write_config(tmp_path, train=LONG)) as job:
        job.wait_for("Saved ")
        if fault == "link":
            hosts.ip(1, "link", "set", "eth0", "down")
        else:
            hosts.kill(hosts.processes(1, "train"))
        assert job.wait(60) == 1
        (message,) = [line for line in job.log.splitlines() if line.startswith("megalm: ")]
        assert (hosts.addresses[1] if fault == "link" else "Rank 1 ") in message
    _assert_no_orphans(hosts)
    _assert_resumes_on_one_host(job, tmp_path)


def test_doctor_sees_both_hosts_and_a_missing_path(hosts, tmp_path):
    with _over_ssh(
        hosts, tmp_path, "doctor", "--quick", "--path", tmp_path, "--path", tmp_path / "absent"
    ) as job:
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
    for cause in (warning, pre_emption):
        slurm(*cause)
        wait_for_state("PENDING")
        step = f"step {saved_steps(tmp_path / 'run')[-1] + 2}/"
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")  # Slurm would wait two minutes.
        wait_until(lambda step=step: step in log.read_text(), 90)
    slurm("scancel", job)
    wait_for_state("CANCELLED")
    assert log.read_text().count("Requeueing") == log.read_text().count("Resuming from") == 2
    assert "tensor 1 x data 2" in log.read_text()
    assert curve(tmp_path / "run", "step") == list(range(1, saved_steps(tmp_path / "run")[-1] + 1))
