"""The plan of a collective: the rows that each device sends and receives, round by round."""

from dataclasses import dataclass
from math import gcd

import numpy as np

from tilescope.plan.tiling import Ints
from tilescope.spec.formats import FORMATS
from tilescope.spec.links import even_shares
from tilescope.spec.problem import Transfer

SCALE_BYTES = 4  # an int8 row travels with its float32 scale


@dataclass(frozen=True, eq=False)
class LinkPlan:
    """A round's messages travel at once, and the next round waits for all of them."""

    sent: Ints  # [round, device]: bytes
    received: Ints

    @property
    def round_bytes(self) -> Ints:
        """[round]: through the busiest link, in its busier direction."""
        return np.asarray(np.maximum(self.sent, self.received).max(axis=1))


def message_width(problem: Transfer) -> int:
    """The columns of the rows that travel.

    An all-reduce or a broadcast may share its tensor out as it likes. If the devices do not divide its rows,
    as in decode, it cuts each row into pieces, so that no link carries more than the others.
    """
    if problem.collective not in ("all_reduce", "broadcast") or problem.shares:
        return problem.width
    return problem.width // gcd(problem.width, problem.devices // gcd(problem.devices, problem.rows))


def plan_links(problem: Transfer) -> LinkPlan:
    devices, ring, width = problem.devices, problem.algorithm == "ring", message_width(problem)
    pieces = problem.width // width
    shares = np.array(problem.row_shares if pieces == 1 else even_shares(problem.rows * pieces, devices))
    device, hop = np.arange(devices), np.arange(1, devices)[:, None]
    rounds: list[tuple[Ints, Ints]] = []

    def add(rows: Ints, source: Ints) -> None:
        """[hop, device]: the rows that it sends, and the device from which it receives."""
        arriving = np.take_along_axis(rows, np.broadcast_to(source, rows.shape) % devices, axis=1)
        if ring:
            rounds.extend(zip(rows, arriving, strict=True))
        else:
            rounds.append((rows.sum(axis=0), arriving.sum(axis=0)))

    source = device - (1 if ring else hop)
    if problem.collective == "send":
        add(shares[None], device - 1)
    if problem.collective == "all_to_all":  # in each round, to the device that is so many places on
        add(shares.reshape(devices, devices)[device, (device + hop) % devices], device - hop)
    if problem.collective == "broadcast":  # scatter, then gather
        add(shares[hop] * (device == 0), device - hop)
    if problem.collective in ("reduce_scatter", "all_reduce"):
        add(shares[(device - hop if ring else device + hop) % devices], source)
    if problem.collective in ("all_gather", "all_reduce", "broadcast"):
        rows = shares[(device - (hop - 1) * ring) % devices]
        if problem.collective == "broadcast":  # the first device has it all already
            rows = rows * ((device + (1 if ring else hop)) % devices != 0)
        add(rows, source)
    row_bytes = FORMATS[problem.dtype].bytes_for(width) + SCALE_BYTES * (problem.dtype == "int8")
    sent, received = np.array(rounds).swapaxes(0, 1) * row_bytes
    return LinkPlan(sent, received)
