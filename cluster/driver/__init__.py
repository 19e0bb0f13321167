"""One replica: its step loop, its workers and their watchdog."""
