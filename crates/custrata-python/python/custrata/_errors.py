"""The exceptions. Each message names the cause and the remedy."""


class Error(Exception):
    """The base of custrata's exceptions."""


class NoDriverError(Error):
    """No usable CUDA driver was found."""


class OutOfMemoryError(Error, MemoryError):
    """There is no room, in the hardware or under a limit. No data was lost."""


class DeviceFaultError(Error):
    """GPU work faulted. The context is lost, and later calls report this first fault."""


class InvalidInputError(Error, ValueError):
    """An argument or a setting is invalid."""


class BusyError(Error):
    """A view holds the object. The same call works once the view is gone."""


class DiskError(Error, OSError):
    """The operating system failed a request, or a stored file is missing or damaged.

    `errno` is the system's, or `EBADMSG` for a damaged file.
    """


class ShutDownError(Error):
    """The runtime is closed, or the process is a forked child or is exiting."""


# Tracebacks and pickles then use the public names.
for _exception in (Error, *Error.__subclasses__()):
    _exception.__module__ = "custrata"
