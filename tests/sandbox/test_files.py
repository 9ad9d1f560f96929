import asyncio
import json
import random
import shutil
import tarfile

import pytest

from sapwood.errors import ConfigError, RunError
from sapwood.sandbox import Sandbox, SandboxError, SandboxFileError, snapshot, workspace

pytestmark = pytest.mark.anyio

# `ls -R` also shows deletion marks that leak through, which `find` would pass over.
STATE = "ls -RA . /tmp; find . /tmp -mindepth 1 -printf '%p %y %m %l\\n' | sort; grep -r '' . /tmp | sort"


async def state(box):
    result = await box.run(STATE)
    assert result.stderr == ""
    return result.stdout


async def test_a_result_has_the_exit_code_and_both_streams(project):
    async with Sandbox(files=project) as box:
        result = await box.run("python3 src/main.py; cat; echo oops > /dev/stderr; exit 3", stdin="é\n")
        assert (result.exit_code, result.stdout, result.stderr) == (3, "hello\né\n", "oops\n")
        assert not result.timed_out and not result.truncated
        assert (await box.run("kill -9 $$")).exit_code == 137
        assert (await box.run("printf '\\xff'")).stdout == "\ufffd"


@pytest.mark.parametrize("command", ["echo \0", "#" * 200_000, "--version"], ids=["nul", "long", "option"])
async def test_an_impossible_command_fails_like_any_other(command):
    async with Sandbox() as box:
        result = await box.run(command)
        assert result.exit_code in (126, 127) and result.stderr


async def test_after_a_fork_neither_side_sees_the_others_writes(project, copy_on_write):
    async with Sandbox(project, copy_on_write=copy_on_write, workdir="/app") as box:
        await box.run("echo shared >> /app/notes.txt; echo kept > /tmp/note")
        async with await box.fork() as branch:
            await box.run("echo parent >> notes.txt; rm -r src /tmp/note")
            await branch.run("echo branch >> notes.txt; touch new")
            assert (
                await box.run("ls . /tmp; cat notes.txt")
            ).stdout == ".:\nnotes.txt\n\n/tmp:\nfirst\nshared\nparent\n"
            seen = await branch.run("pwd; ls; cat notes.txt /tmp/note")
            assert seen.stdout.split() == ["/app", "new", "notes.txt", "src", "first", "shared", "branch", "kept"]
    assert (project / "notes.txt").read_text() == "first\n"
    assert sorted(path.name for path in project.rglob("*")) == ["main.py", "notes.txt", "src"]


async def test_depth_300_with_every_parent_closed(project, scratch):
    box = Sandbox(project)
    for depth in range(300):
        assert (await box.run(f"echo {depth} >> notes.txt; : > at-{depth}; rm -f at-{depth - 1}")).exit_code == 0
        parent, box = box, await box.fork()
        await parent.close()
    async with box:
        assert await box.read("notes.txt") == "first\n" + "".join(f"{depth}\n" for depth in range(300))
        assert (await box.run("ls")).stdout.split() == ["at-299", "notes.txt", "src"]
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("seed", range(4))
async def test_layers_and_snapshots_agree_with_a_sandbox_that_is_never_forked(project, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(workspace, "MAX_LAYERS", 4)
    rng = random.Random(seed)
    paths = ["src", "src/main.py", "src/a", "src/a/b", "notes.txt", "a", "a/b", "a/c", "/tmp/a", "/tmp/a/b"]
    edits = ["rm -rf {0}", "mkdir -p {0}", "rm -rf {0}; mkdir {0}", "echo {2} >> {0}", "chmod 750 {0}", "mv -T {0} {1}"]
    edits += ["ln -sT nowhere/at/all {0}", "mkdir -p {0}; echo {2} > {0}/b"]
    box = Sandbox(project)
    async with Sandbox(project, copy_on_write=False) as plain:
        for step in range(24):
            command = ";".join(rng.choice(edits).format(*rng.sample(paths, 2), step) for _ in range(3))
            await asyncio.gather(box.run(command), plain.run(command))
            parent = box
            if step % 5 == 4:
                await parent.save(tmp_path / "saved")
                box = Sandbox(restore=tmp_path / "saved")
            else:
                box = await parent.fork()
            await parent.close()
            assert await state(box) == await state(plain)
        await box.save(tmp_path / "saved")
        await box.close()
        async with Sandbox(restore=tmp_path / "saved", copy_on_write=False) as copied:
            assert await state(copied) == await state(plain)


async def test_branches_are_named_after_the_task():
    async with Sandbox(task_id="HumanEval/7") as box, await box.fork() as first, await first.fork() as second:
        assert [box.name, first.name, second.name] == ["HumanEval_7", "HumanEval_7-branch-0", "HumanEval_7-branch-1"]


async def test_later_changes_to_the_folder_reach_only_later_sandboxes(project, scratch):
    async with Sandbox(project) as first, Sandbox(project):
        assert len(list(scratch.rglob("notes.txt"))) == 1
        (project / "notes.txt").write_text("later\n")
        async with Sandbox(project) as third:
            assert [await first.read("notes.txt"), await third.read("notes.txt")] == ["first\n", "later\n"]


async def test_commands_in_one_sandbox_run_in_the_order_of_the_calls():
    async with Sandbox() as box:
        await asyncio.gather(*(box.run(f"old=$(cat n); sleep 0.0{5 - n}; echo $old {n} > n") for n in range(5)))
        assert await box.read("n") == "0 1 2 3 4\n"


async def test_files_are_read_and_written_exactly():
    name, contents = "-a b/$(touch x)'\n.bin", bytes(range(256)) * 1000
    async with Sandbox(output_bytes=100) as box:
        await box.write(name, contents)
        assert await box.read_bytes(name) == contents
        assert (await box.run("ls")).stdout == "-a b\n"
        with pytest.raises(SandboxFileError, match=r"missing.*no such file"):
            await box.read("missing")
        with pytest.raises(SandboxFileError, match="Read-only"):
            await box.write("/new", "text")


async def test_symlinks_never_lead_the_host_outside(project, tmp_path, copy_on_write, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_LAYERS", 1)
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "secret").write_text("the secret")
    (project / "given").symlink_to(outside)
    async with Sandbox(project, copy_on_write=copy_on_write) as box:
        await box.run(f"rm -r src; ln -s {outside} src; ln -s {outside}/secret file")
        async with await box.fork() as branch:
            for path in ("given/secret", "src/secret", "file"):
                with pytest.raises(SandboxFileError):
                    await branch.read(path)
                with pytest.raises(SandboxFileError):
                    await branch.write(path, "changed")
            await branch.run("rm src; mkdir src; echo changed > src/secret")
            await branch.save(tmp_path / "saved")
    async with Sandbox(restore=tmp_path / "saved") as restored:
        assert (await restored.run("readlink file; cat src/secret")).stdout == f"{outside}/secret\nchanged\n"
    assert not any(b"the secret" in path.read_bytes() for path in (tmp_path / "saved").iterdir())
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"secret": "the secret"}


async def test_saving_again_writes_only_what_changed(project, tmp_path):
    (project / "large").write_bytes(bytes(1_000_000))
    async with Sandbox(project) as box:
        await box.save(tmp_path / "one")
        first = {path.stat().st_ino for path in (tmp_path / "one").glob("*.tar")}
        await box.write("notes.txt", "second")
        await box.save(tmp_path / "one")
        await box.save(tmp_path / "two")
    sizes = {path.stat().st_ino: path.stat().st_size for path in tmp_path.glob("*/*.tar")}
    assert 0 < sum(size for inode, size in sizes.items() if inode not in first) < 20_000
    shutil.rmtree(tmp_path / "one")
    shutil.rmtree(project)
    async with Sandbox(project, restore=tmp_path / "two") as box:
        assert (await box.run("cat notes.txt; wc -c < large")).stdout == "second1000000\n"


async def test_a_failed_save_keeps_the_one_before(tmp_path, monkeypatch):
    def fill_the_disk(listing, file):
        raise OSError("No space left on device")

    async with Sandbox() as box:
        await box.write("turn", "1")
        await box.save(tmp_path)
        await box.write("turn", "2")
        monkeypatch.setattr(snapshot, "pack", fill_the_disk)
        with pytest.raises(RunError, match="No space"):
            await box.save(tmp_path)
    async with Sandbox(restore=tmp_path) as box:
        assert await box.read("turn") == "1"


@pytest.mark.parametrize("damage", ["version", "cut short", "missing", "../outside", "link/outside", "workspace"])
async def test_a_damaged_snapshot_is_refused(project, tmp_path, scratch, damage):
    saved = tmp_path / "saved"
    async with Sandbox(project) as box:
        await box.save(saved)
    (archive,) = saved.glob("*.tar")
    if damage == "version":
        (saved / "snapshot.json").write_text(json.dumps({"version": 2}))
    elif damage == "cut short":
        archive.write_bytes(archive.read_bytes()[:3072])
    elif damage == "missing":
        archive.unlink()
    else:
        with tarfile.open(archive, "w") as tar:
            for name in ("link", damage):
                link = tarfile.TarInfo(name)
                link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
                tar.addfile(link)
    with pytest.raises(ConfigError, match=str(saved)):
        await Sandbox(restore=saved).__aenter__()
    assert not (tmp_path / "outside").is_symlink()
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"files": "/no/such/folder"}, "sandbox.files"),
        ({"read_only": ["/no/such/folder"]}, "sandbox.read_only"),
        ({"workdir": "/usr/app"}, "sandbox.workdir"),
        ({"timeout": 0}, "sandbox.timeout"),
        ({"memory": 5}, "Did you mean 'memory_mb'"),
    ],
)
async def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        await Sandbox(**settings).__aenter__()


async def test_a_closed_sandbox_says_so():
    async with Sandbox() as box:
        pass
    with pytest.raises(SandboxError, match="closed"):
        await box.run("true")
