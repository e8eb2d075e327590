"""The errors that a user sees. Each carries the exit status that the command line ends with."""


class RaysearchError(Exception):
    """The work could not be done."""

    exit_status = 1


class InputError(RaysearchError):
    """The user's input is wrong; the message says where and what to do."""

    exit_status = 2


class NothingFitsError(RaysearchError):
    """Every legal layout needs more memory than a device has."""


class ClusterError(RaysearchError):
    """The cluster cannot run the work."""


class NoDevicesError(ClusterError):
    """The devices that were asked for do not come."""

    def __init__(self, message: str, nodes_up: int = 0) -> None:
        super().__init__(message)
        self.nodes_up = nodes_up
        """When the wait ended. An autoscaler may take them away as soon as nothing asks for them."""
