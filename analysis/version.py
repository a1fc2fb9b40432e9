"""The release number. The build reads it here, so an uninstalled source tree also has it."""

__version__ = "0.5.0"
