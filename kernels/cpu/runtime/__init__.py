"""What runs a program: its records, the time loop that reads them, and the threads."""
