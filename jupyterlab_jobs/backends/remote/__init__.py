"""What every backend on another machine shares."""
