"""Which tests the quick run takes: a sample of each function's cases, but none that is heavy."""

import zlib

ONE_IN = 8


def split(items):
    """Those to run, and the others. A case's name decides, so every run takes the same ones."""
    cases = {}
    for item in items:
        if not item.get_closest_marker("heavy"):
            cases.setdefault((item.path, item.originalname), []).append(item)
    taken = set()
    for each in cases.values():
        each.sort(key=lambda item: zlib.crc32(item.name.encode()))
        taken.update(each[: 1 + len(each) // ONE_IN])
    return [x for x in items if x in taken], [x for x in items if x not in taken]
