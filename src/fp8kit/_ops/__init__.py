"""The verbs. Each checks its arguments, chooses a back end and wraps the result.

torch cannot trace them: code that may be compiled calls those of `_bridges.verbs`.
"""
