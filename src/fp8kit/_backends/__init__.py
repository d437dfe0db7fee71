"""Where work runs: the array libraries that hold the data, and the back ends that convert it."""
