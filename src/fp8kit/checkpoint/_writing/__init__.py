"""From a choice of schemes to files: planned first, then written in bounded memory."""
