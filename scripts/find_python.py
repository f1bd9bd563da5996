"""Print the path of a Python that has megalm and the given extras. Without one, make .venv first."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]
VENV = REPO / ".venv"
TORCH = "torch==2.13.0"
OLDEST_TORCH = (2, 11)


def ask(python: str, code: str) -> str:
    """What the code prints, or nothing if it fails. It runs outside the checkout, which is no installation."""
    if not os.path.exists(python):
        return ""
    done = subprocess.run([python, "-c", code], capture_output=True, text=True, cwd="/")
    return done.stdout.strip() if done.returncode == 0 else ""


def has(python: str, packages: "list[str]") -> bool:
    return bool(
        ask(python, f"from importlib.metadata import version; print([version(p) for p in {packages}])")
    )


def packages_of(extras: "list[str]") -> "list[str]":
    import tomllib

    optional = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    packages = []
    for requirement in (requirement for extra in extras for requirement in optional[extra]):
        nested = re.fullmatch(r"megalm\[(.*)\]", requirement)
        packages += packages_of(nested[1].split(",")) if nested else re.findall(r"^[\w.-]+", requirement)
    return packages


def run(*command: str) -> None:
    print("+", *command, file=sys.stderr)
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit("Setting up failed, for the reason above. Mend that, and run this again.")


def make_venv(python: str) -> None:
    if not has(python, ["pip"]):
        run(sys.executable, "-m", "venv", str(VENV))
    if has(python, ["torch"]):
        return
    try:
        torch = metadata.distribution("torch")
    except metadata.PackageNotFoundError:
        run(python, "-m", "pip", "install", "--quiet", TORCH)
        return
    if tuple(map(int, torch.version.split(".")[:2])) < OLDEST_TORCH:
        sys.exit(f"{sys.executable} has torch {torch.version}, and megalm needs 2.11 or later. Upgrade it.")
    # That torch may be built for this host's GPUs, so the new environment borrows it.
    packages = ask(python, "import sysconfig; print(sysconfig.get_path('purelib'))")
    Path(packages, "borrowed_torch.pth").write_text(f"{torch.locate_file('')}\n")


def check_gpus(python: str) -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    if "GPU 0" in listed and not ask(python, "import torch; print(torch.ones(1, device='cuda') + 1)"):
        sys.exit(
            f"This host has GPUs that the torch of {python} cannot use. Install a build of torch that fits "
            'their driver, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        )


def main(extras: "list[str]") -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(
            f"megalm needs Python 3.11 or later, and {sys.executable} is older. Set PYTHON to a newer one."
        )
    python = sys.executable if has(sys.executable, ["megalm"]) else str(VENV / "bin" / "python")
    wanted = ["megalm", *packages_of(extras)]
    with open(__file__) as lock:
        if not has(python, wanted):
            fcntl.flock(lock, fcntl.LOCK_EX)  # Two scripts may start at once.
        if not has(python, wanted):
            if python != sys.executable or Path(sys.prefix) == VENV:
                make_venv(python)
            target = f"{REPO}[{','.join(extras)}]" if extras else str(REPO)
            run(python, "-m", "pip", "install", "--quiet", "--editable", target)
    check_gpus(python)
    print(python)


if __name__ == "__main__":
    main(sys.argv[1:])
