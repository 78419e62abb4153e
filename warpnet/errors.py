"""Every refusal is a `WarpNetError`, and also the built-in exception a caller would expect."""


class WarpNetError(Exception):
    """Base class of every error that WarpNet raises on purpose."""


class InputError(WarpNetError, ValueError):
    """An argument has the wrong shape, device or value."""


class InputTypeError(InputError, TypeError):
    """An argument has the wrong Python type or dtype."""


class InputIndexError(InputError, IndexError):
    """An index or an axis lies outside a tensor."""


class CheckpointError(WarpNetError, ValueError):
    """A model's file is damaged, or disagrees with the model's other files."""


class MissingFileError(WarpNetError, FileNotFoundError):
    """A file, folder or hub repository does not exist or cannot be reached."""


class UnsupportedError(WarpNetError, ValueError, NotImplementedError):
    """A valid architecture, setting or task that WarpNet does not implement."""


class DeviceError(WarpNetError, RuntimeError):
    """The requested device is missing, unusable or has failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The device has too little free memory."""


class NumericError(WarpNetError, FloatingPointError):
    """A model's result is not finite, usually because the dtype's range is too small."""


class WarpNetWarning(UserWarning):
    """Something that changes a result or its speed without making it wrong."""
