"""From one kernel call with symbolic arguments to a launch and its conditions."""
