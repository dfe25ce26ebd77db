"""Real SQL servers on free loopback ports. Their data is in a temporary folder."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from . import until
from .server import free_port

IS_ROOT = os.geteuid() == 0
PSYCOPG = "psycopg" if find_spec("psycopg") else "psycopg2"


def find_program(*names):
    """Debian keeps these off an ordinary user's PATH."""
    more = ["/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"))[::-1])]
    path = os.pathsep.join([os.environ["PATH"], *more])
    found = [program for name in names if (program := shutil.which(name, path=path))]
    return found[0] if found else None


class SqlServer:
    ready = b""
    stop_signal = signal.SIGKILL
    runs_as_root = True

    def __enter__(self):
        self.port = free_port()
        # Not pytest's folder, which only its owner can enter.
        self.folder = Path(tempfile.mkdtemp(prefix="userlock-sql-"))
        self._as_user, self._process = {}, None
        if IS_ROOT and not self.runs_as_root:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        try:
            self._initialize()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        log = self.folder / "log"
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                self._command(), cwd=self.folder, stdout=output, stderr=output, **self._as_user
            )
        until(lambda: self.ready in log.read_bytes() or self._process.poll() is not None, 60)
        assert self._process.poll() is None, log.read_text()

    def stop(self):
        if self._process is not None:
            self._process.send_signal(self.stop_signal)
            self._process.wait()

    def _run(self, *command):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, **self._as_user)
        assert done.returncode == 0, done.stderr


class Postgres(SqlServer):
    ready = b"ready to accept connections"
    stop_signal = signal.SIGQUIT  # which takes its other processes along
    runs_as_root = False

    def __init__(self, *settings):
        self._settings = settings
        self._programs = Path(find_program("initdb")).resolve().parent

    @property
    def url(self):
        return f"postgresql+{PSYCOPG}://postgres@127.0.0.1:{self.port}/postgres"

    def _initialize(self):
        options = ["--no-sync", "--auth=trust", "--username=postgres", "--no-locale", "-EUTF8"]
        self._run(self._programs / "initdb", *options, "data")

    def _command(self):
        settings = [f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories="]
        settings += ["fsync=off", "max_connections=200", *self._settings]
        return [self._programs / "postgres", "-D", "data", *[f"--{each}" for each in settings]]


class PgBouncer(SqlServer):
    """In transaction mode, with fewer connections to the server than it has clients."""

    ready = b"process up"
    runs_as_root = False

    def __init__(self, postgres):
        self._postgres = postgres

    url = Postgres.url

    def _initialize(self):
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={self._postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
        )

    def _command(self):
        return [find_program("pgbouncer"), "pgbouncer.ini"]


class MySql(SqlServer):
    """MySQL, or else MariaDB."""

    ready = b"ready for connections"

    def __init__(self):
        self._program = find_program("mysqld", "mariadbd")
        self._is_maria = b"MariaDB" in subprocess.check_output([self._program, "--version"])

    @property
    def url(self):
        return f"mysql+pymysql://root@127.0.0.1:{self.port}/bank"

    def _options(self):
        options = ["--no-defaults", f"--datadir={self.folder}/data", *["--user=root"] * IS_ROOT]
        return [*options, "--innodb-flush-log-at-trx-commit=2", "--skip-log-bin"]

    def _initialize(self):
        if self._is_maria:
            login = "--auth-root-authentication-method=normal"
            self._run(find_program("mariadb-install-db"), *self._options(), login)
        else:
            self._run(self._program, *self._options(), "--initialize-insecure")
        (self.folder / "first.sql").write_text("CREATE DATABASE IF NOT EXISTS bank;\n")

    def _command(self):
        options = [f"--port={self.port}", "--bind-address=127.0.0.1", "--socket=mysql.sock"]
        options += [f"--init-file={self.folder}/first.sql", "--performance-schema=OFF"]
        return [self._program, *self._options(), *options, *["--mysqlx=OFF"] * (not self._is_maria)]
