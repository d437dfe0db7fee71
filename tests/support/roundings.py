"""A rounding that has been added to the specification, and to nothing else."""

from fp8kit._spec import cast, reference

NEW = "to_prime"


def add_one(monkeypatch):
    """The options check and the reference take it, so that a failure is the back end's own."""
    encode = reference.encode
    monkeypatch.setattr(cast, "ROUNDINGS", (*cast.ROUNDINGS, NEW))
    monkeypatch.setattr(
        reference, "encode", lambda x, format, _, *rest: encode(x, format, "toward_zero", *rest)
    )
