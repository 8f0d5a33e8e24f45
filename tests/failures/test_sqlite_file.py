"""What can go wrong with a SQLite file: a full disk, no right to write, and a crowd."""

import resource
import tempfile

import pytest

from tests.failures.scene import ONE_ATTEMPT, story
from tests.support.waiting import PATIENCE, until


@pytest.fixture
def backend(sqlite_backend):
    return sqlite_backend


async def test_full_disk_refuses_defer_and_keeps_what_was_acknowledged(scene):
    caller = scene.script("""
        import resource
        big = plan().model_copy(update={"text": "x" * 50_000})
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, resource.RLIM_INFINITY))
        try:
            for _ in range(1000):
                print(job.defer_sync(big).id)
        except duly.StoreUnavailable as error:
            Path("error").write_text(str(error))
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        print(job.defer_sync(big).id)
    """)

    assert await caller.exit_code() == 0

    error = (scene.folder / "error").read_text()
    assert str(scene.backend.path) in error
    assert "space" in error
    assert sorted(caller.output.split()) == sorted(found.id for found in await scene.app.search())


async def test_worker_recovers_from_a_full_disk_by_itself(scene):
    running = await scene.defer("loop", "wait")
    worker = scene.worker()
    await scene.sees(running, "started")
    # Too little for one page of the write-ahead log, and enough for the worker's complaint.
    resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))
    scene.release(running)
    waiting = await scene.defer("loop")
    await worker.says("cannot claim")
    assert (await running.status()).state == "running"

    resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    for handle in (running, waiting):
        await handle.result(PATIENCE)
        assert await story(handle) == ONE_ATTEMPT


async def test_read_only_store_refuses_defer_until_it_is_writable_again(scene):
    with tempfile.TemporaryDirectory() as folder:  # unlike tmp_path, any user can reach it
        caller = scene.script(f"""
            asyncio.run(job.defer(plan()))  # loads every module while they can be read
            folder, value = Path({folder!r}), plan()
            if os.getuid() == 0:  # permissions do not bind root
                os.chown(folder, 65534, 65534)
                os.setuid(65534)
            app.store = f"sqlite:///{{folder}}/duly.db"
            def allow(mode):
                for path in (folder, *folder.iterdir()):
                    path.chmod(mode)
            async def main():
                async with app:
                    await job.defer(value)
                allow(0o500)
                try:
                    await job.defer(value)
                except duly.StoreUnavailable as error:
                    print(error)
                allow(0o700)
                await job.defer(value)
                print("stored", len(await app.search()))
            asyncio.run(main())
        """)
        assert await caller.exit_code() == 0

    assert "writable" in caller.output
    assert "stored 2" in caller.output


async def test_eight_processes_open_one_new_file_and_write_at_once(scene):
    await scene.app.close()
    scene.app.store = f"sqlite:///{scene.folder}/new.db"
    source = """
        async def main():
            async with app.worker():
                for handle in [await job.defer(plan()) for _ in range(25)]:
                    await handle.result()
        Path(f"{os.getpid()}.ready").touch()
        while not Path("go").exists():
            time.sleep(0.001)
        asyncio.run(main())
    """
    crowd = [scene.script(source, DULY_STORE=scene.app.store) for _ in range(8)]
    await until(lambda: len(list(scene.folder.glob("*.ready"))) == 8, "all to be ready")

    (scene.folder / "go").touch()

    assert [(await process.exit_code(), process.output) for process in crowd] == [(0, "")] * 8
    found = await scene.app.search(limit=1000)
    assert [(each.state, each.attempts) for each in found] == [("completed", 1)] * 200
