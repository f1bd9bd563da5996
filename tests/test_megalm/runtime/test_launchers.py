"""Hostfiles, the variables of each launcher, and what reaches the ranks."""

import json
import os
import random
import sys
from unittest import mock

import pytest

from megalm.runtime.environment import first_host, rank_environment, take_local_rank
from megalm.runtime.errors import UserError
from megalm.runtime.launch import read_hostfile
from tests.jobs import MEGALM, Job, assert_one_message, free_port, megalm, write_config
from tests.runs import curve

# It runs the remote command here, with as bare an environment as ssh gives.
SSH_STUB = """#!/bin/sh
printf '%s\\n' "$@" >> "$0.log"
for last; do :; done
cd / && echo 'A greeting from the login shell' && exec env -i /bin/sh -c "$last"
"""
RECORDER = """
import json, os, sys
from megalm.runtime.launch import run_as_rank
def work(world, _):
    with open(f"rank{world.rank}.json", "w") as file:
        json.dump([sys.argv[1:], sys.executable, dict(os.environ)], file)
    return 0
run_as_rank(work)
"""


def _hosts(folder, content, encoding="utf-8"):
    (folder / "hosts").write_bytes(content.encode(encoding))
    return [(host.target, host.name, list(host.ranks)) for host in read_hostfile(folder / "hosts")]


def test_a_hostfile_as_people_write_it(tmp_path):
    draw = random.Random(0)
    for _ in range(200):
        lines, expected, rank = [], [], 0
        for number in range(draw.randint(1, 4)):
            slots, user, gap = (
                draw.randint(1, 3),
                draw.choice(["", "me@", "a.b@c@"]),
                draw.choice([" ", "\t", "  "]),
            )
            name = draw.choice([f"gpu-{number}.lab", f"10.0.0.{number}", f"fe80::{number}"])
            count = draw.choice([f"slots={slots}", f"SLOTS = {slots}", f"slots={slots} max_slots=9"])
            line = f"{user}{name}{gap}{'' if slots == 1 and draw.random() < 0.5 else count}"
            lines += [
                draw.choice(["", gap, "# a slots=0"]),
                draw.choice(["", gap]) + line + draw.choice(["", " #x"]),
            ]
            expected.append((user + name, name, list(range(rank, rank + slots))))
            rank += slots
        encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16"])
        assert _hosts(tmp_path, draw.choice(["\n", "\r\n"]).join(lines), encoding) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a slots=2\nb slot=2", "line 2: 'slot=2'"),
        ("a\n\nme@A slots=2", "line 3: A is on line 1 too"),
        ("# none\r\na slots=0", "line 2: slots is 0"),
        ("a slots=two", "line 1: slots is two"),
        ("a,b slots=2", "line 1: 'a,b' is no host"),
        ("a:2222 slots=2", "line 1: 'a:2222' is no host"),
        ("-oProxyCommand=x slots=1", "line 1: '-oProxyCommand=x' is no host"),
        ("# none", "names no host"),
    ],
)
def test_a_bad_hostfile_gives_its_line(tmp_path, content, words):
    with pytest.raises(UserError, match=f"hosts.*{words}"):
        _hosts(tmp_path, content)


@pytest.mark.slow
def test_a_dry_run_prints_the_rank_map_and_a_missing_hostfile_is_fatal(tmp_path):
    command = (
        "train",
        write_config(tmp_path),
        "parallel.tensor=2",
        "--hostfile",
        tmp_path / "hosts",
        "--dry-run",
    )
    assert_one_message(megalm(*command), "no hostfile", str(tmp_path / "hosts"))
    (tmp_path / "hosts").write_text("me@a slots=1\nb slots=3\n")
    plan = json.loads(megalm(*command, "--ssh", "false").stdout)
    assert [tuple(row.values()) for row in plan["ranks"]] == [
        (0, "me@a", 0, 0, 0),
        (1, "b", 0, 1, 0),
        (2, "b", 1, 0, 1),
        (3, "b", 2, 1, 1),
    ]
    assert plan["master_addr"] == "a"
    assert not (tmp_path / "run").exists()
    assert_one_message(megalm(*command, "--master-addr", "localhost"), "a cannot reach the first host")
    assert_one_message(megalm(*command, "--min-ranks", 5), "--min-ranks is 5", "only 4 slot(s)")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["locally", "over ssh"])
def test_arguments_and_settings_arrive_intact(tmp_path, monkeypatch, way):
    from megalm.runtime.launch import Cluster, launch_cluster, launch_local

    odd = ["a b", "it's", '"quoted"', "$HOME", "", "`x`;\n*", "${local_rank}", "naïve"]
    (folder := tmp_path / "a $folder's name").mkdir()
    (stub := tmp_path / "ssh").write_text(SSH_STUB)
    stub.chmod(0o755)
    (tmp_path / "hosts").write_text("localhost\nme@127.0.0.1")
    monkeypatch.chdir(folder)
    for name in ("NCCL_ODD", "ASKED_FOR", "NOT_ASKED_FOR"):
        monkeypatch.setenv(name, "$a 'b\"")
    if way == "locally":
        assert launch_local(["-c", RECORDER, *odd], 2, hang_timeout=60) == 0
    else:
        ssh = [str(stub), "-p", "2222", "-o", "User Option"]
        cluster = Cluster(read_hostfile(tmp_path / "hosts"), "127.0.0.1", ssh=ssh, export=["ASKED_FOR"])
        assert launch_cluster(["-c", RECORDER, *odd], cluster, hang_timeout=60) == 0
        assert (tmp_path / "ssh.log").read_text().count("-p\n2222\n-o\nUser Option\n") == 2
    for rank in range(2):
        arguments, python, variables = json.loads((folder / f"rank{rank}.json").read_text())
        assert (arguments, python) == (odd, sys.executable)
        assert variables["NCCL_ODD"] == variables["ASKED_FOR"] == "$a 'b\""
        assert ("NOT_ASKED_FOR" in variables) == (way == "locally")


@pytest.mark.slow
def test_a_host_that_cannot_be_reached_is_named(tmp_path):
    (tmp_path / "hosts").write_text("localhost slots=2")
    done = megalm("doctor", "--hostfile", tmp_path / "hosts", "--ssh", "false")
    assert_one_message(done, "Could not start on localhost (ranks 0 to 1)")


@pytest.mark.parametrize("option", [["--local_rank=3"], ["--local-rank=3"], ["--local_rank", "3"]])
@pytest.mark.parametrize("place", range(4))
def test_the_local_rank_may_stand_anywhere(option, place):
    arguments = ["train", "a.yaml", "run.dir=--local_rank=1"]
    with mock.patch.dict(os.environ, RANK="3", WORLD_SIZE="4", MASTER_ADDR="a"):
        assert take_local_rank([*arguments[:place], *option, *arguments[place:]]) == arguments
        assert rank_environment().local_rank == 3


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "doctor"])
def test_ranks_start_with_each_spelling_of_the_local_rank(tmp_path, command):
    shared = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    words = (
        ["train", write_config(tmp_path), "train.steps=2"] if command == "train" else ["doctor", "--quick"]
    )
    with (
        Job(tmp_path, *MEGALM, "--local_rank=0", *words, env={**shared, "RANK": "0"}) as first,
        Job(tmp_path, *MEGALM, *words, "--local-rank=1", env={**shared, "RANK": "1"}) as second,
        Job(tmp_path, *MEGALM, *words, env={**shared, "RANK": "2", "LOCAL_RANK": "2"}) as third,
    ):
        assert (first.wait(), second.wait(), third.wait(), second.log) == (0, 0, 0, "")
    if command == "train":
        assert len(curve(first.run_dir)) == 2
    else:
        assert json.loads(first.log)["hosts"][0]["ranks"] == [0, 1, 2]


SLURM = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "7"}
STEP = {**SLURM, "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "g[07-08]"}
MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (STEP, (5, 8, 1, "g07")),
        ({**STEP, "SLURM_STEP_NUM_NODES": "1"}, (5, 8, 1, "127.0.0.1")),
        ({**STEP, "RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "m"}, (1, 2, 0, "m")),
        ({**MPI, "MASTER_ADDR": "m"}, (3, 4, 0, "m")),
        ({**MPI, **STEP, "SLURM_JOB_NODELIST": "a,b"}, (3, 4, 0, "a")),
        (SLURM, None),  # A batch script is no rank.
        ({**STEP, "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, None),
    ],
)
def test_each_launchers_variables(variables, expected):
    with mock.patch.dict(os.environ, variables, clear=True):
        place = rank_environment()
    assert (place and (place.rank, place.size, place.local_rank, place.address)) == expected


def test_several_hosts_need_an_address():
    with mock.patch.dict(os.environ, MPI, clear=True), pytest.raises(UserError, match="-x MASTER_ADDR"):
        rank_environment()
    assert first_host("rack[1-2]-gpu[07,09],login") == "rack1-gpu07"
