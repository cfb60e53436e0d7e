"""Earlier releases of tsbridge, each really installed in an environment of its own."""

import compileall
import io
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

from tests.support.harness import ROOT

FIRST = "a10048b"  # 0.1.0, with database format 1
SECOND = "919cf55"  # 0.2.0, with format 2
THIRD = "f18d59c"  # 0.3.0, with format 3


def unpack(commit, folder):
    """Its source, or None in a copy of the project that lacks the history."""
    if not shutil.which("git"):
        return None
    command = ["git", "archive", "--format=zip", commit, "tsbridge", "hooks"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        return None
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    compileall.compile_dir(folder, quiet=1)  # once, rather than in each environment
    return Path(folder)


class Environment:
    """A virtual environment that borrows the libraries of the one in which the tests run, but not its tsbridge."""

    def __init__(self, folder, source):
        venv.create(folder, symlinks=True)
        self.python = Path(folder) / "bin" / "python"
        (self.packages,) = Path(folder).glob("lib/*/site-packages")
        (self.packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        self.install(source)

    def install(self, source):
        """What `pip install --upgrade` does to the files."""
        shutil.rmtree(self.packages / "tsbridge", ignore_errors=True)
        shutil.copytree(source / "tsbridge", self.packages / "tsbridge")
        shutil.copytree(source / "hooks", self.packages / "tsbridge" / "hooks")

    def run(self, site, *arguments, code=0):
        command = [self.python, *arguments]
        done = subprocess.run(command, env=site.env, cwd=site.dir, capture_output=True, text=True, timeout=90)
        assert done.returncode == code, (done.stdout, done.stderr)
        return done

    def cli(self, site, *arguments, code=0):
        return self.run(site, "-m", "tsbridge", *map(str, arguments), code=code)
