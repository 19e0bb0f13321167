"""The error of a deployment that finds no room."""

from shardwell.cluster.errors import DeploymentError


class PlacementError(DeploymentError):
    """Too few devices are free, or they have too little memory."""
