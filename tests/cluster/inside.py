"""Runs the tests that conftest.py sends, each with the cluster as its argument."""

import reprlib
import sys
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

import ray
from loopback import add_node, start_cluster

sys.path.append(str(Path(__file__).parents[1]))
# The GPUs are only names, which show where Ray puts things.
NODE = {"num_cpus": 1, "num_gpus": 1}


def main():
    pipe, cluster = Connection(int(sys.argv[1])), start_cluster(NODE, NODE)
    while True:
        module, name, arguments = pipe.recv()
        try:
            if not cluster.worker_nodes:
                add_node(cluster, NODE)
            if not ray.is_initialized():
                ray.init(cluster.address)
            getattr(import_module(module), name)(cluster=cluster, **arguments)
            pipe.send(None)
        except BaseException as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            values = (f"{name} = {reprlib.repr(value)}\n" for name, value in frame.f_locals.items())
            pipe.send("".join([*traceback.format_exception(error), *values]))


if __name__ == "__main__":
    main()
