"""The nodes of a Flower grid in an order that is the same in every simulation."""

import logging
import time

from flwr.serverapp import Grid

# A child of Flower's logger, so that the lines appear in a Flower user's own stream.
log = logging.getLogger("flwr.fedquad")

POLL_SECONDS = 0.1
QUIET_POLLS = 20  # without a new node. A simulation takes longer than that to start Ray anyway


def wait_for_nodes(grid: Grid, least: int, settle: bool) -> list[int]:
    """The connected nodes, once there are `least`; with `settle`, once no more are arriving.

    A ServerApp starts while a simulation is still registering its nodes. Their ids are random,
    but they register in the order of their partitions. Real nodes go by their names first.
    """
    most, quiet = 0, 0
    while (count := len(list(grid.get_node_ids()))) < least or (settle and quiet < QUIET_POLLS):
        most, quiet = max(most, count), 0 if count > most else quiet + 1
        if count < least and quiet % 300 == QUIET_POLLS:
            log.info("Waiting for nodes to connect: %d of %d are there", count, least)
        time.sleep(POLL_SECONDS)
    nodes = sorted(grid.get_nodes(), key=lambda node: (node.name, node.registered_at, node.node_id))
    return [node.node_id for node in nodes]
