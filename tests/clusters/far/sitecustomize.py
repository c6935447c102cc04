"""Makes every Python in a sandbox share one cache of compiled code, keyed by the source's hash.

Tests keep making new copies of the same files: the product's bundle in each `dir` and on each
cloud machine, and each environment that a job builds. Compiling those again would cost more than
the tests themselves. Debian's Python imports this module when it starts.
"""

import _imp
import marshal
import os
import sys
from _frozen_importlib_external import SourceFileLoader  # Loaded already, unlike importlib.

_CACHE = "/var/cache/bytecode"
_compile = SourceFileLoader.source_to_code


def _source_to_code(loader, data, path, *arguments, **options):
    if arguments or options or not isinstance(data, bytes):
        return _compile(loader, data, path, *arguments, **options)
    cached = f"{_CACHE}/{_imp.source_hash(sys.flags.optimize, data).hex()}-{len(data)}"
    try:
        with open(cached, "rb") as file:  # noqa: PTH123
            code = marshal.loads(file.read())
    except (OSError, EOFError):
        code = _compile(loader, data, path)
        _store(cached, code)
    _imp._fix_co_filename(code, os.fspath(path))
    return code


def _store(cached, code):
    draft = f"{cached}.{os.urandom(4).hex()}"
    try:
        with open(draft, "wb") as file:  # noqa: PTH123
            file.write(marshal.dumps(code))
        os.rename(draft, cached)  # noqa: PTH104
    except OSError:
        pass  # Only the sandbox's ordinary user may write there.


SourceFileLoader.source_to_code = _source_to_code
