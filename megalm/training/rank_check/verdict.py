"""From what each rank has found in a check, to the ranks that are wrong and those that are slow."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

# A rank is slow if it takes this many times as long as its peers. GPUs of one kind differ by about a tenth.
SLOW = 1.25


class Finding(NamedTuple):
    """One rank's part of a check, as JSON data.

    is_repeatable: whether any one result came out often enough to judge the others by.
    wrong_passes: in how many passes its results differed from those of most replicas.
    first_difference: the order and the description of the earliest tensor that differed.
    slowness: the time of its blocks over that of the other replicas' same blocks.
    wrong_matmuls: how often its own matmul with a known result was wrong.
    """

    rank: int
    host: str
    replica: int
    is_repeatable: bool
    wrong_passes: int
    first_difference: tuple[Sequence[int], str] | None
    slowness: float
    wrong_matmuls: int
    matmul_seconds: float


class Suspects(NamedTuple):
    """At least one of these ranks is at fault. `times` is how often the fault showed."""

    findings: list[Finding]
    symptom: str
    times: int = 1

    @property
    def ranks(self) -> list[int]:
        return [finding.rank for finding in self.findings]

    def __str__(self) -> str:
        by_host: dict[str, list[str]] = {}
        for finding in self.findings:
            by_host.setdefault(finding.host, []).append(str(finding.rank))
        names = "; ".join(f"{', '.join(ranks)} on {host}" for host, ranks in by_host.items())
        return f"rank {names}" if len(self.findings) == 1 else f"one of the ranks {names}"


def wrong_ranks(findings: Sequence[Finding], passes: int) -> Suspects | None:
    """A wrong result spreads to the ranks that receive it, so the suspects are those on which it shows first."""
    if failed := [finding for finding in findings if finding.wrong_matmuls]:
        count = max(max(finding.wrong_matmuls, finding.wrong_passes) for finding in findings)
        return Suspects(
            failed, f"a matmul with a known result was wrong, in {count} of {passes} tries", count
        )
    replicas = {finding.replica for finding in findings if finding.wrong_passes}
    traces = [
        (own.first_difference, own) for own in findings if own.replica in replicas and own.first_difference
    ]
    if not traces:
        return None
    order, description = min(difference for difference, _ in traces)
    earliest = [finding for difference, finding in traces if difference[0] == order]
    count = max(finding.wrong_passes for finding in findings)
    symptom = (
        f"{description} differed between replicas that had the same micro-batch, in {count} of {passes} tries"
    )
    return Suspects(earliest, symptom, count)


def slow_ranks(findings: Sequence[Finding]) -> list[Suspects]:
    """The ranks of a replica wait for each other within a block. Only their own matmuls tell them apart."""
    usual = statistics.median_low(finding.matmul_seconds for finding in findings)
    slow = [
        Suspects([own], f"a matmul takes it {own.matmul_seconds / usual:.1f} times as long as most ranks")
        for own in findings
        if own.matmul_seconds > SLOW * usual
    ]
    explained = {suspects.findings[0].replica for suspects in slow}
    by_replica: dict[int, list[Finding]] = {}
    for finding in findings:
        if finding.slowness > SLOW and finding.replica not in explained:
            by_replica.setdefault(finding.replica, []).append(finding)
    for own in by_replica.values():
        worst = max(finding.slowness for finding in own)
        slow.append(
            Suspects(own, f"its layers take {worst:.1f} times as long as those of the other replicas")
        )
    return slow
