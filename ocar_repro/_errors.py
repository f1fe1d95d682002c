"""The class of the errors that this package raises about what it was given."""


class UsageError(ValueError):
    """A setting, an input or a file that cannot be used. The message names the cause.

    The command line prints it as one line, unless its cause arose in a user's own code. Any other
    `ValueError` keeps its traceback.
    """
