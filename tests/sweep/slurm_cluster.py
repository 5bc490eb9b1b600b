"""A private one-node Slurm on loopback, from Debian's slurm-wlm and munge. It needs root."""

import contextlib
import os
import socket
import subprocess
import time

# Jobs get whole cores of two threads, so a job that asks for one CPU is given two.
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 Sockets=1 CoresPerSocket=2 ThreadsPerCore=2 RealMemory=8000
PartitionName=debug Nodes=ALL Default=YES State=UP
PartitionName=hidden Nodes=ALL Hidden=YES State=UP
"""


def run_slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()


def poll_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def start_cluster(directory, monkeypatch):
    host = socket.gethostname().split(".")[0]
    (directory / "slurm.conf").write_text(
        CONFIG.format(host=host, directory=directory, ports=[find_free_port(), find_free_port()])
    )
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # version 2 would look for systemd
    (directory / "munge.key").write_bytes(os.urandom(128))
    (directory / "munge.key").chmod(0o600)
    monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}

    with contextlib.ExitStack() as stack:

        def start_daemon(*command):
            log = stack.enter_context((directory / f"{command[0]}.log").open("w"))
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.terminate)

        start_daemon(
            "munged",
            "--foreground",
            "--force",
            *(f"--{flag}={directory}/munge.{suffix}" for flag, suffix in files.items()),
        )
        poll_until((directory / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D")
        poll_until(lambda: run_slurm("sinfo", "--partition=debug", "--noheader", "--format=%T") == "idle")
        try:
            yield
        finally:
            run_slurm("scancel", "--me")
            poll_until(lambda: not run_slurm("squeue", "--all", "--noheader"))
