"""One log from all processes, which no process ever waits for."""
