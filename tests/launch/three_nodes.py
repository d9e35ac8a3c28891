"""A Slurm cluster on one machine: a head and three nodes, each with a network and a host name of its own.

They share the file system, and their network has no way out. Each node has one fake GPU of type a100.
"""

import contextlib
import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests import runs

NODES = ("node1", "node2", "node3")
ADDRESSES = {name: f"10.77.1.{number}" for number, name in enumerate(("head", *NODES), 1)}
_SETTINGS = """
ClusterName=three
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
SlurmdTimeout=15
MessageTimeout=5
KillWait=2
GresTypes=gpu
NodeName=node[1-3] CPUs=4 Gres=gpu:a100:1
PartitionName=test Nodes=node[1-3] Default=YES State=UP
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    def on(self, host):
        """The words that run a command on one of the hosts."""
        become = (
            f'hostname {host} && mount --bind "$0/hosts" /etc/hosts && SLURM_CONF="$0/slurm.conf" exec "$@"'
        )
        # `ip netns exec` would hide the cgroups, without which slurmd does not start.
        enter = ["nsenter", f"--net=/run/netns/{_namespace(host)}", "unshare", "--uts", "--mount"]
        return [*enter, "bash", "-c", become, self.folder]

    def ask(self, *command):
        return subprocess.run([*self.on("head"), *command], capture_output=True, text=True).stdout

    def cut_off(self, node):
        """Pull a node's cable. Its processes go on, and none of its connections is closed."""
        _ip(f"-n {_namespace('head')} link set dev {node} down")


@contextlib.contextmanager
def running():
    if os.geteuid() or not all(map(shutil.which, ("ip", "munged", "slurmctld", "slurmd"))):
        pytest.skip("a cluster in namespaces needs root, iproute2 and Slurm")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        cluster = Cluster(folder)
        _write_settings(folder)
        for host in ADDRESSES:
            _ip(f"netns add {_namespace(host)}")
            stack.callback(_remove, host)
        _connect_hosts()
        munge_files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        munge_flags = [f"--{flag}={folder}/munge.{suffix}" for flag, suffix in munge_files.items()]
        daemons = [("head", "munged", "--foreground", "--force", *munge_flags), ("head", "slurmctld", "-D")]
        daemons += [(node, "slurmd", "-D") for node in NODES]
        for host, *command in daemons:
            daemon = subprocess.Popen([*cluster.on(host), *command])
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)
            runs.until((folder / "munge.sock").exists, 20)
        runs.until(lambda: cluster.ask("sinfo", "-h", "-o", "%D %t").strip() == "3 idle", 30)
        yield cluster


def _write_settings(folder):
    for name in ("state", *(f"spool-{node}" for node in NODES)):
        (folder / name).mkdir()
    (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu Type=a100 File={folder}/gpu0\n")
    os.mknod(folder / "gpu0", stat.S_IFCHR, os.stat("/dev/null").st_rdev)
    lines = ["127.0.0.1 localhost", *(f"{address} {host}" for host, address in ADDRESSES.items())]
    (folder / "hosts").write_text("\n".join(lines) + "\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))


def _connect_hosts():
    head = _namespace("head")
    _ip(f"-n {head} link add name net type bridge")
    for node in NODES:
        _ip(f"link add name {node} netns {head} type veth peer name net netns {_namespace(node)}")
        _ip(f"-n {head} link set dev {node} master net up")
    for host, address in ADDRESSES.items():
        _ip(f"-n {_namespace(host)} addr add {address}/24 dev net")
        for device in ("net", "lo"):
            _ip(f"-n {_namespace(host)} link set dev {device} up")


def _remove(host):
    """End the jobs that are left on a host, and remove it."""
    for process in _ip(f"netns pids {_namespace(host)}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(process), 9)
    _ip(f"netns delete {_namespace(host)}")


def _namespace(host):
    return f"volproc-{os.getpid()}-{host}"


def _ip(words):
    return subprocess.check_output(["ip", *words.split()], text=True)
