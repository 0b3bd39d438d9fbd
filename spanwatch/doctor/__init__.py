"""Says what spanwatch can and cannot see of each agent, and which setting would cure that."""

from spanwatch.doctor.diagnosis import Diagnosis, diagnose

__all__ = ["Diagnosis", "diagnose"]
