"""The files through which a cell's process and its runner talk.

They have names, since a container inherits no descriptors.
"""

BRIEF = "brief.json"
MESSAGES = "messages"  # a named pipe, from the cell
ANSWERS = "answers"  # and one to it
