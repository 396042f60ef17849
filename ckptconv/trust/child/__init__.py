"""What runs in the child process, whose Python may be as old as 3.9 and have no ckptconv."""
