"""Text to an outcome, functional calls and control terms, and expressions to values."""
