"""Searching the space of completed schedules. The names here are all that a plugin needs."""

from nautilus.tuners.protocol import Candidate, CostModel, Hole, Outcome, Sketch, Space, Tuner, Violation

__all__ = ["Candidate", "CostModel", "Hole", "Outcome", "Sketch", "Space", "Tuner", "Violation"]
