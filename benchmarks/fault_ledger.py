"""The fault campaign's own record of the committed checkpoints, and its check that none is lost.

It reads the files without megalm's code, and changes none. So it cannot tidy up what a kill has left behind.
"""

import hashlib
import json
from collections.abc import Callable, Collection
from pathlib import Path


class Fault(Exception):
    """The job has broken a promise."""


class Ledger:
    """The steps that were ever committed in one place. Pruning must leave the last `keep_last`, and the permanent."""

    def __init__(self, place: str, keep_last: int, is_permanent: Callable[[int], bool]) -> None:
        self.committed: set[int] = set()
        self._place, self._keep_last, self._is_permanent = place, keep_last, is_permanent

    @property
    def newest(self) -> int:
        return max(self.committed, default=0)

    def check(self, present: Collection[int]) -> None:
        self.committed.update(present)  # A kill may land between a commit and its mark.
        required = {*sorted(self.committed)[-self._keep_last :], *filter(self._is_permanent, self.committed)}
        if lost := required.difference(present):
            raise Fault(f"The checkpoints of steps {sorted(lost)} are lost from {self._place}.")


def intact_on_disk(run: Path) -> list[int]:
    """Return the steps of a run folder's checkpoints, after checking every file against its checksum."""
    if set_aside := sorted(run.glob("*/step_*.*")):
        raise Fault(f"The job has set {set_aside[0]} aside.")
    for folder in run.glob("*/step_*"):
        for name, entry in json.loads((folder / "manifest.json").read_bytes())["files"].items():
            if (folder / name).exists():
                _check_file(f"{folder}/{name}", (folder / name).read_bytes(), entry["sha256"])
            elif not (
                folder / "remote.url"
            ).exists():  # A fetched checkpoint downloads files as it needs them.
                raise Fault(f"{folder}/{name} is missing.")
    return [int(folder.name.removeprefix("step_")) for folder in run.glob("checkpoints/step_*")]


def _check_file(name: str, content: bytes, sha256: str) -> None:
    if hashlib.sha256(content).hexdigest() != sha256:
        raise Fault(f"{name} does not match its checksum.")


class Bucket:
    """A new bucket of the S3 server at `endpoint`."""

    def __init__(self, endpoint: str, name: str) -> None:
        import boto3  # Unlike s3fs it starts no thread, which matters to a process that forks.

        self.url, self._name = f"s3://{name}", name
        self._client = boto3.client("s3", endpoint_url=endpoint)
        self._client.create_bucket(Bucket=name)
        self._verified: dict[str, dict[str, str]] = {}  # The ETag of each file of a checked folder.

    def _read(self, key: str) -> bytes:
        return self._client.get_object(Bucket=self._name, Key=key)["Body"].read()

    def intact_steps(self) -> list[int]:
        """Return the steps that the newest manifest lists, after checking all their files."""
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name)
        tags = {entry["Key"]: entry["ETag"] for page in pages for entry in page.get("Contents", ())}
        if not (manifests := [key for key in tags if key.startswith("manifests/")]):
            return []
        listed = json.loads(self._read(max(manifests)))["checkpoints"]
        for folder in {entry[part] for entry in listed.values() for part in ("folder", "frozen")} - {None}:
            own_tags = {key: tag for key, tag in tags.items() if key.startswith(f"{folder}/")}
            if self._verified.get(folder) != own_tags:
                self._check_folder(folder, own_tags)
                self._verified[folder] = own_tags
        return list(map(int, listed))

    def _check_folder(self, folder: str, present: Collection[str]) -> None:
        def read(name: str) -> bytes:
            if f"{folder}/{name}" not in present:
                raise Fault(f"{self.url}/{folder}/{name} is missing.")
            return self._read(f"{folder}/{name}")

        for name, entry in json.loads(read("manifest.json"))["files"].items():
            _check_file(f"{self.url}/{folder}/{name}", read(name), entry["sha256"])
