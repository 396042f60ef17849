"""--trust: the only place where a checkpoint's code runs, and always in a child process."""
