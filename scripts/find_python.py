"""Print the path of a Python that has megalm and the given extras. Without one, make .venv first.

python scripts/find_python.py [--torch VERSION] [EXTRA...]
"""

import argparse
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
        sys.exit("Setting up failed, for the reason above. Fix that, and run this again.")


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


def torch_version(python: str) -> str:
    return ask(python, "from importlib.metadata import version; print(version('torch'))")


def install_megalm(python: str, extras: "list[str]", *requirements: str) -> None:
    target = f"{REPO}[{','.join(extras)}]" if extras else str(REPO)
    run(python, "-m", "pip", "install", "--quiet", *requirements, "--editable", target)


def python_with_torch(version: str, extras: "list[str]") -> str:
    """The Python of a separate environment, with that release of torch. `newest` is upgraded on every call."""
    venv = VENV / f"torch-{version}"
    python = str(venv / "bin" / "python")
    if not has(python, ["pip"]):
        run(sys.executable, "-m", "venv", str(venv))
    before = torch_version(python)
    if version == "newest":
        run(python, "-m", "pip", "install", "--quiet", "--upgrade", "torch")
    elif not before:
        run(python, "-m", "pip", "install", "--quiet", f"torch=={version}.*")
    installed = torch_version(python)
    if installed != before or not has(python, ["megalm", *packages_of(extras)]):
        install_megalm(python, extras, f"torch=={installed}")  # Pinned, so that no extra can replace it.
    print(f"Using torch {installed}, in {venv}.", file=sys.stderr)
    return python


def default_python(extras: "list[str]") -> str:
    """This Python if it has megalm, or else that of .venv."""
    python = sys.executable if has(sys.executable, ["megalm"]) else str(VENV / "bin" / "python")
    wanted = ["megalm", *packages_of(extras)]
    with open(__file__) as lock:
        if not has(python, wanted):
            fcntl.flock(lock, fcntl.LOCK_EX)  # Two scripts may start at once.
        if not has(python, wanted):
            if python != sys.executable or Path(sys.prefix) == VENV:
                make_venv(python)
            install_megalm(python, extras)
    return python


def check_gpus(python: str) -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    if "GPU 0" in listed and not ask(python, "import torch; print(torch.ones(1, device='cuda') + 1)"):
        sys.exit(
            f"This host has GPUs that the torch of {python} cannot use. Install a build of torch that fits "
            'their driver, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        )


def torch_release(text: str) -> str:
    if text == "newest":
        return text
    if not re.fullmatch(r"\d+\.\d+(\.\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a release, such as 2.11, nor 'newest'")
    if tuple(map(int, text.split("."))) < OLDEST_TORCH:
        raise argparse.ArgumentTypeError("megalm needs torch 2.11 or later")
    return text


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(
            f"megalm needs Python 3.11 or later, and {sys.executable} is older. Set PYTHON to a newer one."
        )
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("extras", nargs="*", metavar="EXTRA")
    parser.add_argument("--torch", type=torch_release, metavar="VERSION", help="such as 2.11, or newest")
    options = parser.parse_args()
    extras, release = options.extras, options.torch
    python = python_with_torch(release, extras) if release else default_python(extras)
    check_gpus(python)
    print(python)


if __name__ == "__main__":
    main()
