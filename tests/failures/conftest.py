import pytest

from tests.failures.scene import Scene
from tests.support.processes import Processes


@pytest.fixture
async def scene(backend, tmp_path):
    with Processes(tmp_path) as processes:
        scene = Scene(backend, processes, tmp_path)
        async with scene.app:
            yield scene
