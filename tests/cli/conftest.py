import pytest

from warpnet.cli.inputs import InputFile


@pytest.fixture
def read(tmp_path):
    """Writes a file, and gives its inputs."""

    def read(name, content, **settings):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(InputFile(str(path), **settings))

    return read
