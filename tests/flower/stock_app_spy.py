"""Runs a Flower app whose nodes are slow to register, and records each round's messages."""

import pickle
import runpy
import sys
import time
from pathlib import Path

import ray._private.node
from flwr.server.superlink.fleet.vce import vce_api
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.superlink.grid import InMemoryGrid

partitions, rounds, stock_runtime = {}, [], vce_api.run_api
register, create = vce_api._register_nodes, InMemoryLinkState.create_node
exchange = InMemoryGrid.send_and_receive


def register_nodes(**options):
    partitions.update(register(**options))
    return partitions


def create_node(*arguments, **options):
    time.sleep(0.3)
    return create(*arguments, **options)


def send_and_receive(grid, messages, timeout):
    if replies := exchange(grid, messages, timeout=timeout):
        by_partition = {partitions[each.metadata.src_node_id]: each for each in replies}
        rounds.append((messages[0].content["arrays"], by_partition))
    return replies


vce_api._register_nodes, InMemoryLinkState.create_node = register_nodes, create_node
InMemoryGrid.send_and_receive = send_and_receive
# It would ask the cloud metadata address where it runs.
ray._private.node.Node.start_api_server = lambda *_, **__: None
runpy.run_path(sys.argv[1], run_name="__main__")
assert vce_api.run_api is stock_runtime and "fedquad_flwr.flower.engine" not in sys.modules
Path("rounds.pickle").write_bytes(pickle.dumps(rounds))
