import pytest

pytest.register_assert_rewrite("tests.profiler.on_gpu")
