"""The verbs. Each checks its arguments, chooses a back end and wraps the result."""
