"""Libraries: declaring exports, covering their ranges with plans, and the files that result."""
