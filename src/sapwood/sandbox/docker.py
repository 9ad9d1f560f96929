"""The Docker Engine back end: a container for each sandbox, which runs only for as long as a command does."""

import os
import re
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from pathlib import Path
from tarfile import TarFile, TarInfo
from tempfile import TemporaryFile
from typing import IO, Any

import psutil

from sapwood.config.sandbox import SandboxConfig
from sapwood.errors import import_extra
from sapwood.sandbox import snapshot
from sapwood.sandbox.backend import MB, Command, Limit, Result, SandboxError, environment, mount_points
from sapwood.sandbox.listing import flatten

docker = import_extra("docker", "docker")

HOST_LABEL, PROCESS_LABEL = "sapwood.host", "sapwood.process"
INPUT = "/.sandbox"
POLL_SECONDS, DISK_POLL_SECONDS = 0.05, 1.0


@contextmanager
def _engine(action: str) -> Iterator[None]:
    try:
        yield
    except (docker.errors.DockerException, OSError) as error:
        raise SandboxError(
            f"Docker could not {action}: {error}\nCheck that the engine at sandbox.docker_host is running and has "
            "sandbox.image, or set sandbox.backend to bubblewrap."
        ) from error


def _host() -> str:
    """The place within which a process id means something."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {os.getuid()} {namespace.stat().st_ino if namespace.exists() else ''}"


def _process(pid: int) -> str | None:
    """A name that a later process with the same id will not have. It does not move when the clock is set."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{pid} {process.create_time() - psutil.boot_time():.1f}"
    return None


def _clear_abandoned(api: Any) -> None:
    for container in api.containers(all=True, filters={"label": f"{HOST_LABEL}={_host()}"}):
        owner = container["Labels"][PROCESS_LABEL]
        if _process(int(owner.split()[0])) != owner:
            with suppress(docker.errors.APIError):  # Another process is clearing it too.
                api.remove_container(container["Id"], v=True, force=True)


class Container:
    """The writable folders are volumes, which the engine can stream in and out while the container is stopped."""

    def __init__(self, api: Any, config: SandboxConfig, name: str, *, image_files: bool) -> None:
        self.api, self.config = api, config
        self.allowance: int | None = None
        volumes = [*mount_points(config).values(), INPUT]
        mounts = [docker.types.Mount(path, "", no_copy=not image_files) for path in volumes]
        mounts += [docker.types.Mount(str(path), str(path), "bind", read_only=True) for path in config.read_only]
        limits = api.create_host_config(
            mounts=mounts,
            read_only=True,
            network_mode="bridge" if config.network else "none",
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            mem_limit=config.memory_mb * MB,
            memswap_limit=config.memory_mb * MB,
            pids_limit=config.processes,
            ulimits=[docker.types.Ulimit(name="fsize", soft=config.disk_mb * MB, hard=config.disk_mb * MB)],
        )
        self.id = api.create_container(
            config.image,
            name=name,
            entrypoint=["sleep", "infinity"],
            user="0:0",
            working_dir=config.workdir,
            environment=environment(config),
            use_config_proxy=False,  # The host's proxy addresses can hold passwords.
            labels={HOST_LABEL: _host(), PROCESS_LABEL: _process(os.getpid())},
            host_config=limits,
        )["Id"]

    @classmethod
    def open(cls, config: SandboxConfig, restore: Path | None, name: str) -> "Container":
        layers = snapshot.first_layers(config.files, restore)
        files = flatten([layer.listing for layer in layers], {})
        with _engine("make a container"), ExitStack() as undo:
            address = config.docker_host
            api = docker.APIClient(address, version="auto") if address else docker.from_env().api
            _clear_abandoned(api)
            container = cls(api, config, name, image_files=not restore)
            undo.callback(container.close)
            for part, destination in mount_points(config).items():
                inside = {path.partition("/")[2]: file for path, file in files.items() if path.startswith(f"{part}/")}
                with TemporaryFile() as archive:
                    snapshot.pack(inside, archive)
                    container._put(destination, archive)
            undo.pop_all()
        return container

    def _put(self, destination: str, archive: IO[bytes]) -> None:
        archive.seek(0)
        self.api.put_archive(self.id, destination, archive)

    def _stream(self, folder: str) -> Iterator[bytes]:
        return self.api.get_archive(self.id, f"{folder}/.")[0]

    def fork(self, name: str) -> "Container":
        with _engine("clone a container"), ExitStack() as undo:
            branch = Container(self.api, self.config, name, image_files=False)
            undo.callback(branch.close)
            branch.allowance = self.allowance
            for folder in mount_points(self.config).values():
                self.api.put_archive(branch.id, folder, self._stream(folder))
            undo.pop_all()
        return branch

    def save(self, path: Path) -> None:
        with _engine("read a container's files"), ExitStack() as stack:
            archives: dict[str, IO[bytes]] = {}
            for part, folder in mount_points(self.config).items():
                archives[part] = stack.enter_context(TemporaryFile())
                archives[part].writelines(self._stream(folder))
                archives[part].seek(0)
            layer = snapshot.unpack(archives)
        snapshot.save([layer], path)

    def close(self) -> None:
        with _engine("remove a container"), suppress(docker.errors.NotFound):
            self.api.remove_container(self.id, v=True, force=True)

    def run(self, command: Command) -> Result:
        with _engine("run a command"), ThreadPoolExecutor(1) as reader:
            self._put_stdin(command.stdin)
            self.api.start(self.id)
            try:
                self.allowance = self.allowance or self._disk_used() + self.config.disk_mb * MB
                allowance = max(self.allowance, self._disk_used())  # An overfull sandbox may still delete files.
                argv = ["/bin/sh", "-c", f'exec "$@" < {INPUT}/stdin', "sh", *command.argv]
                execution = self.api.exec_create(self.id, argv)
                reading = reader.submit(self._collect, execution, command)
                limit: Limit | None = None
                deadline, next_look = time.monotonic() + command.timeout, time.monotonic() + DISK_POLL_SECONDS
                while not limit and not reading.done():
                    wait([reading], POLL_SECONDS)
                    if not reading.done() and (time.monotonic() >= deadline or command.cancelled.is_set()):
                        limit = "time"
                    elif time.monotonic() >= next_look:
                        limit = "disk" if self._disk_used() > allowance else None
                        next_look = time.monotonic() + DISK_POLL_SECONDS
                if not limit and self._disk_used() > allowance:
                    limit = "disk"
                exit_code = 0 if limit else reading.result()
            finally:
                self.api.stop(self.id, timeout=0)  # This ends every process that the command left.
        return command.result(exit_code, limit)

    def _put_stdin(self, data: bytes) -> None:
        member = TarInfo("stdin")
        member.size = len(data)
        with BytesIO() as archive:
            with TarFile(fileobj=archive, mode="w") as tar:
                tar.addfile(member, BytesIO(data))
            archive.truncate(tar.offset)
            self._put(INPUT, archive)

    def _collect(self, execution: dict[str, str], command: Command) -> int:
        for stdout, stderr in self.api.exec_start(execution, stream=True, demux=True):
            command.stdout.add(stdout or b"")
            command.stderr.add(stderr or b"")
        while (state := self.api.exec_inspect(execution))["Running"]:  # It closed its output early.
            time.sleep(POLL_SECONDS)
        return state["ExitCode"]

    def _disk_used(self) -> int:
        folders = [*mount_points(self.config).values(), INPUT]
        output = self.api.exec_start(self.api.exec_create(self.id, ["du", "-skc", *folders], stderr=False))
        total = re.search(rb"(\d+)\s+total\s*$", output)
        if not total:
            raise SandboxError(f"Cannot measure the container's disk use with du: {output[-200:]!r}")
        return int(total[1]) * 1024
