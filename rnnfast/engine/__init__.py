"""The one path from a call to whatever runs it. docs/architecture.md follows a call along it."""

from rnnfast.engine.plan import call, forget
from rnnfast.engine.session import logging_to, note, reference_only

__all__ = ["call", "forget", "logging_to", "note", "reference_only"]
