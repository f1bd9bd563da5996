"""Checking a machine or a cluster before a job is given to it. See docs/clusters.md."""

from megalm.tools.doctor.checks import examine
