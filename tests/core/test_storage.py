"""Episode storage, format versions, atomic writes, training checkpoints and instruction validation."""

import errno
import io
import json
import threading

import numpy as np
import pytest
import torch
from msgspec import Struct

from etude_core.errors import EtudeError
from etude_core.nn.trainer import Trainer, run_training
from etude_core.schema.encoder_spec import EncoderSpec
from etude_core.schema.episode_records import ControllerInputs, EpisodeHeader, EpisodeSummary, Tick
from etude_core.schema.instruction import Instruction
from etude_core.storage.episode_store import EpisodeStore
from etude_core.storage.journal import read_journal
from etude_core.storage.safetensors_io import load_tensors, save_tensors
from etude_core.storage.workspace import Workspace
from etude_robot.recording.recorder import DISK_FULL_MESSAGE, Recorder
from tests.support.cli_driver import wait_until
from tests.support.factories import SLIDER, make_start_command, render_slider_frame, write_episode


@pytest.fixture
def store(tmp_path):
    return EpisodeStore(tmp_path / "episodes")


def test_every_frame_is_kept_in_order(store):
    episode = write_episode(store, "one", [0.2] * 45)
    frames = list(episode.iter_images("eye"))
    assert len(frames) == 46
    for tick, image in frames:
        assert np.abs(image - render_slider_frame(SLIDER.cameras[0], tick.inputs.state[0]).astype(int)).mean() < 2


def test_truncated_journal_keeps_its_complete_records(store):
    path = write_episode(store, "one", [1.0] * 3).directory / "journal.bin"
    content = path.read_bytes()
    all_records = read_journal(path)
    counts = set()
    for length in range(12, len(content)):
        for padding in (b"", b"\0" * 600):  # some file systems leave zeros after a power cut
            path.write_bytes(content[:length] + padding)
            records = read_journal(path)
            assert records == all_records[: len(records)]
            counts.add(len(records))
    assert counts >= set(range(len(all_records)))


def test_unfinalized_episode_is_not_listed(store):
    write_episode(store, "one", [1.0])
    store.create_writer(
        EpisodeHeader(episode="two", robot="robot", spec=SLIDER, generation=0, scene_seed=None, start_time=0.0)
    )
    assert [summary.episode for summary in store.list_summaries()] == ["one"]
    with pytest.raises(EtudeError, match="no episode"):
        store.load("two")


def test_relabeling_does_not_modify_the_journal(store):
    path = write_episode(store, "one", [1.0]).directory / "journal.bin"
    before = path.read_bytes()
    store.relabel_episode("one", "discarded")
    assert path.read_bytes() == before
    assert store.load("one").summary.outcome == store.list_summaries()[0].outcome == "discarded"


def test_failed_recording_is_a_fault_and_loses_only_that_episode(store):
    recorder = Recorder(store)

    def record_episode(name):
        recorder.begin_episode(
            EpisodeHeader(episode=name, robot="robot", spec=SLIDER, generation=0, scene_seed=None, start_time=0.0)
        )
        tick = Tick(
            inputs=ControllerInputs(0, (0,), 0),
            mode="running",
            step=0,
            motion=None,
            observed=True,
            frame_times={"eye": 0},
        )
        recorder.add_tick(tick, {"eye": render_slider_frame(SLIDER.cameras[0], 0)})
        return recorder.finalize_episode(
            EpisodeSummary(
                episode=name,
                start=make_start_command(),
                scene_seed=None,
                outcome="failure",
                termination_reason="label",
                step_count=0,
                duration_s=0.0,
                operator_steps=0,
            )
        ).result()

    store.root.touch()
    assert "cannot be recorded" in record_episode("one")
    store.root.unlink()
    assert record_episode("two") is None
    assert [summary.episode for summary in store.list_summaries()] == ["two"]


def test_later_format_version_is_rejected(store, tmp_path, monkeypatch):
    directory = write_episode(store, "one", [1.0]).directory
    (directory / "summary.json").write_text(json.dumps({"format": 9}))
    (directory / "journal.bin").write_bytes(b"ETUDEJNL\x09\0\0\0")
    with monkeypatch.context() as patch:
        patch.setattr("etude_core.storage.safetensors_io.FORMAT_VERSION", 9)
        save_tensors(tmp_path / "model", {}, EncoderSpec("int8"))
    for read in (store.list_summaries, lambda: store.load("one"), lambda: load_tensors(tmp_path / "model", Struct)):
        with pytest.raises(EtudeError, match="has format 9"):
            read()


def test_safetensors_format_1_still_loads(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("etude_core.storage.safetensors_io.FORMAT_VERSION", 1)
        save_tensors(tmp_path / "model", {"w": np.ones(3)}, EncoderSpec("int8"))
    assert load_tensors(tmp_path / "model", EncoderSpec)[0]["w"].tolist() == [1, 1, 1]


def test_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    save_tensors(tmp_path / "model", {"w": np.zeros(3)}, EncoderSpec("int8"))
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save_tensors(tmp_path / "model", {"w": np.ones(3)}, EncoderSpec("int8"))
    assert not load_tensors(tmp_path / "model", Struct)[0]["w"].any()


def test_a_workspace_keeps_its_first_encoder(tmp_path):
    Workspace(tmp_path).pin_encoder_spec(EncoderSpec("int8"))
    manifest = tmp_path / "workspace.json"
    manifest.write_text(manifest.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Workspace(tmp_path).pin_encoder_spec(EncoderSpec("fp32")) == EncoderSpec("int8")


def test_resumed_training_matches_uninterrupted_training(tmp_path):
    def train_model(checkpoint, stop_early=False):
        torch.manual_seed(0)
        trainer = Trainer()
        trainer.net = torch.nn.Linear(3, 1)
        trainer.optimizers["net"] = torch.optim.Adam(trainer.parameters(), fused=True)

        def train_step():
            trainer.apply_gradients("net", trainer.net(torch.randn(4, 3)).square().mean())

        training = run_training(
            trainer=trainer,
            train_step=train_step,
            total_steps=250,
            episodes=["one"],
            checkpoint_path=tmp_path / checkpoint,
        )
        return [next(training)] if stop_early else list(training), trainer.net.weight.tolist()

    counts, weights = train_model("uninterrupted")
    assert counts == [100, 200, 250]
    train_model("stopped", stop_early=True)
    assert train_model("stopped") == ([200, 250], weights)


def test_instruction_normalizes_only_whitespace_and_unicode():
    assert Instruction.parse(" Ferme\tla  fene\u0302tre [b]$x$\r\n").text == "Ferme la fenêtre [b]$x$"


@pytest.mark.parametrize("raw_text", ["", " \n", "\ufeff", "...", "x" * 501, "go\x1b[2J", "go \udcff"])
def test_invalid_instruction_is_rejected(raw_text):
    with pytest.raises(EtudeError, match="instruction"):
        Instruction.parse(raw_text)


def test_recording_retries_on_a_full_disk_and_saves_the_complete_episode(tmp_path, monkeypatch):
    source_episode = write_episode(EpisodeStore(tmp_path / "first"), "one", [1.0] * 9)
    disk_full = threading.Event()

    class FullDiskFile(io.FileIO):
        def write(self, content):
            if disk_full.is_set():
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content[:100])

    monkeypatch.setattr("io.FileIO", FullDiskFile)
    recorder = Recorder(store := EpisodeStore(tmp_path / "second"))
    images = source_episode.iter_images("eye")
    disk_full.set()
    recorder.begin_episode(source_episode.header)
    for tick in source_episode.ticks:
        recorder.add_tick(tick, {"eye": next(images)[1]} if tick.frame_times else {})
    finalized = recorder.finalize_episode(source_episode.summary)
    wait_until(lambda: recorder.fault == DISK_FULL_MESSAGE)
    disk_full.clear()
    assert (finalized.result(10), recorder.fault) == (None, None)
    assert store.load("one").ticks == source_episode.ticks
    assert len(list(store.load("one").iter_observations())) == len(source_episode.observed_ticks)
