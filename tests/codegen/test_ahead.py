"""Helpers share the compiling, and whatever becomes of them, the result is right."""

import sys

import pytest

from tests.support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has helpers")

CODE = """
    import os
    from numbakern.codegen import Native, ahead

    def times(factor):
        def scaled(x: int) -> int:
            return factor * x
        return Native(scaled)

    natives, compiled = [*map(times, range(12))], []
    os.register_at_fork(after_in_child=lambda: {in_helper})
    ahead.listeners.append(compiled.append)
    ahead.compile_ahead(lambda: [native.address for native in natives], cores=3)
    early = len(compiled)
    assert [native(2) for native in natives] == [*range(0, 24, 2)]
    print(early < len(natives), len(compiled) == early)
"""


@pytest.mark.parametrize(
    ("in_helper", "expected"),
    [
        ("None", "True True"),
        ("os._exit(1)", "False True"),
        ("setattr(Native, '_object_code', None)", "True False"),
    ],
)
def test_each_kernel_is_compiled_by_a_helper_or_else_when_needed(tmp_path, in_helper, expected):
    output = run_python(CODE.format(in_helper=in_helper), NUMBAKERN_CACHE_DIR=tmp_path)
    assert output.strip() == expected
