"""What Open MPI, Slurm or Kubernetes tells a process about its job."""

import os
import re
import socket
from typing import NamedTuple

from jaxbreg.config import InputError
from jaxbreg.extras import require


class Launch(NamedTuple):
    """What a launcher does not say is None."""

    host: str | None = None  # of process 0
    processes: int | None = None
    rank: int | None = None
    local_rank: int | None = None  # among the processes on this host


def detect(processes: int | None) -> Launch:
    """Open MPI comes first, since `mpirun` inside a Slurm job inherits Slurm's variables."""
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        # Such as "1531576320.0;tcp://10.0.0.1,10.0.1.1:34911". Open MPI 5 does not set it.
        uri = os.environ.get("OMPI_MCA_orte_hnp_uri", "")  # noqa: SIM112
        host = re.search(r"tcp://([^,:]+)|tcp6://\[([^,\]]+)", uri)
        counts = (_integer(f"OMPI_COMM_WORLD_{name}") for name in ("SIZE", "RANK", "LOCAL_RANK"))
        return Launch((host[1] or host[2]) if host else None, *counts)
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):  # set by srun, and not by sbatch alone
        first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]  # of "gpu[07-09,12],big"
        counts = (_integer(f"SLURM_{name}") for name in ("NTASKS", "PROCID", "LOCALID"))
        return Launch(first, *counts)
    if (rank := _integer("JOB_COMPLETION_INDEX")) is not None:
        return _indexed_job(rank, processes)
    return Launch()


def _indexed_job(rank: int, processes: int | None) -> Launch:
    """A pod of a Kubernetes Job with a headless service is JOB-RANK.SERVICE.NAMESPACE.svc..."""
    name = re.match(rf"([^.]+)-{rank}\.([^.]+)\.([^.]+)\.svc\b", socket.getfqdn())
    if name is None:
        return Launch(rank=rank)
    job, service, namespace = name.groups()
    if processes is None:
        api = require("kubernetes", "Under Kubernetes, leaving out --processes")
        try:
            api.config.load_incluster_config()
            processes = api.client.BatchV1Api().read_namespaced_job(job, namespace).spec.parallelism
        except (api.config.ConfigException, api.client.ApiException) as error:
            raise InputError(f"Cannot read the Job {job}, so give --processes. {error}") from None
    return Launch(f"{job}-0.{service}", processes, rank)


def _integer(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
