"""Size limits, far above real needs, which turn runaway input into a clear error."""

REQUEST_BYTES = 16 << 20
YAML_BYTES = 1 << 20
YAML_DEPTH = 32
YAML_NODES = 100_000  # with each alias counted in full
INPUT_FILES = 500_000
LOG_BYTES = 8 << 30
LOG_TAIL_BYTES = 16 << 20  # the end that is kept of a log that exceeds LOG_BYTES
