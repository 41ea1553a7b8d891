"""Fills a folder with what a Python lacks to run this checkout, with no network and no build.

Usage: prepare.py WHEELS FOLDER. With FOLDER on its path, that Python finds the checkout's backends.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[2]
TOOLS = ["optax", "pytest", "pytest-xdist", "hypothesis"]


def pip_install(*arguments):
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit("A package is missing. Run `make wheels` on a machine with a network.")
    return done.stdout


def install_missing(requirements, wheels, folder):
    """With `--target` alone, pip would want a wheel of each package that is there already."""
    links = ["--find-links", wheels] if Path(wheels).is_dir() else []
    report = json.loads(pip_install("--dry-run", "--report", "-", *links, *requirements))
    if missing := [package["download_info"]["url"] for package in report["install"]]:
        pip_install("--no-deps", "--no-compile", "--target", folder, *missing)


def declare(project, folder):
    """Write the metadata that an install would. It hides that of an optiframe that is installed."""
    name, version = project["name"], project["version"]
    (info := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = []
    for group, points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{point} = {module}" for point, module in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines) + "\n")


def main(wheels, folder):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    shutil.rmtree(folder, ignore_errors=True)
    install_missing([*project["dependencies"], *TOOLS], wheels, folder)
    declare(project, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
