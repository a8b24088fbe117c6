"""One model over several machines. Rank 0 schedules, and the others repeat its steps."""
