"""A Ray cluster of several nodes on one machine, which can reach nothing else.

Ray asks cloud metadata addresses about the machine unless it finds a bootstrap file, and looks for an outward address
unless told not to. Both are switched off here, and it only ever starts in a namespace that has nothing but a loopback.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

INSIDE = "SAPWOOD_LOOPBACK"
NAMESPACE = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
PATIENT_SECONDS = 300
# Ray's own limits suit an idle machine. A killed node refuses connections, so it is still noticed at once.
RAY_SETTINGS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 200,
    "health_check_timeout_ms": 1000 * PATIENT_SECONDS,
    "agent_register_timeout_ms": 1000 * PATIENT_SECONDS,
    "raylet_start_wait_time_s": PATIENT_SECONDS,
    "raylet_client_num_connect_attempts": PATIENT_SECONDS,
    "py_gcs_connect_timeout_s": PATIENT_SECONDS,
    "gcs_rpc_server_connect_timeout_s": PATIENT_SECONDS,
    "gcs_rpc_server_reconnect_timeout_s": PATIENT_SECONDS,
    "gcs_server_request_timeout_seconds": PATIENT_SECONDS,
    "worker_register_timeout_seconds": PATIENT_SECONDS,
    "memory_monitor_refresh_ms": 0,  # It would kill workers for the memory that other programs take.
}


@contextmanager
def isolated(arguments, **options):
    """Python with these arguments, as a process in the namespace. Models come from folders or the hub's cache."""
    # A short path, since those of Ray's sockets start with it.
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home).chmod(0o755)
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {
            "HF_HOME": str(Path.home() / ".cache" / "huggingface"),
            **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
            **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), home),
            **dict.fromkeys((INSIDE, "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
            **dict.fromkeys(("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"), "0"),
            **{f"RAY_{name}": str(value) for name, value in RAY_SETTINGS.items()},
        }
        command = [*NAMESPACE, sys.executable, *arguments]
        with subprocess.Popen(command, env=environment, **options) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    kill_with_descendants(process.pid)


def kill_with_descendants(pid):
    for process in (top := psutil.Process(pid), *top.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def add_node(cluster, node):
    """Returns once Ray knows of it, and of the death of any before it."""
    if cluster.head_node:
        cluster.wait_for_nodes(PATIENT_SECONDS)
    cluster.add_node(wait=False, **node)
    cluster.wait_for_nodes(PATIENT_SECONDS)


def kill_node(cluster):
    """The last node goes as in a power cut, with all its workers at once."""
    *_, node = cluster.worker_nodes
    kill_with_descendants(node.all_processes["raylet"][0].process.pid)
    cluster.remove_node(node, allow_graceful=False)


def restart_isolated():
    """Run this script again inside the namespace, unless it is there already."""
    if INSIDE not in os.environ:
        with isolated(sys.argv) as process:
            sys.exit(process.wait())


def start_cluster(*nodes):
    """Each of `nodes` is the arguments of one node, and the first is the head. Nothing is connected to it yet."""
    if INSIDE not in os.environ or [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Ray may only start inside `isolated`.")
    from ray.cluster_utils import Cluster

    cluster = Cluster()  # Its processes end with this one.
    add_node(cluster, {**nodes[0], "include_dashboard": False})
    for node in nodes[1:]:
        add_node(cluster, node)
    os.environ["RAY_ADDRESS"] = cluster.address  # or `auto` might find the processes of a cluster in another namespace
    return cluster
