"""The simulator's public names."""

from qopt.sim.job import simulate
from qopt.sim.reports import SimulateReport
from qopt.sim.simulator import Simulator

__all__ = ["SimulateReport", "Simulator", "simulate"]
