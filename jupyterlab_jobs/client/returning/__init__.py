"""Brings back the files that a job wrote, in one operation that can be cut short and undone.

`requests` says what is wanted here, `planning` compares that with what is here and makes steps,
`applying` makes them, and `operation` keeps their record. An undo and a roll-back are requests too.
"""
