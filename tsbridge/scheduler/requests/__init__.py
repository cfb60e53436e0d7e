"""What people and programs ask for. These only write rows; the cycle of each run's own host acts on them."""
