"""Plain typed data that every other room shares. Standard library only."""
