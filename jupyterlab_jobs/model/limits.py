"""Limits far above real needs, which turn a runaway into a clear refusal."""

REQUEST_BYTES = 16 << 20
YAML_BYTES = 1 << 20
YAML_DEPTH = 32
YAML_NODES = 100_000  # with each alias counted in full
INPUT_FILES = 500_000
LOG_BYTES = 8 << 30
LOG_TAIL_BYTES = 16 << 20  # of what is beyond that
