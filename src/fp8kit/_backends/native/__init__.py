"""The CPU back end: the C++ core, and the Python that describes work to it."""
