"""Where a process's unsettled messages are kept, so that they outlive it."""
