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
