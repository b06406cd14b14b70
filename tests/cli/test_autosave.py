"""Saving by the clock, and what a run without --checkpoint saves beside its output."""

import signal

import pytest
from harness import Refused, mpirun
from jobs import FOR_EVER, RUN, Job, checkpoints_in, impatient_mpirun, logged, write_files

# Every step takes longer than this.
OFTEN = RUN | {"checkpoint_minutes": 1e-12}
SAVED = "start it again with --resume"


@pytest.fixture
def files(onnxfit):
    return write_files(onnxfit)


@pytest.fixture
def autosave(tmp_path):
    return tmp_path / "tuned.onnx.autosave"


def kill_once_saved(onnxfit, launcher=(), **options):
    with Job(onnxfit, launcher, **OFTEN, **options, steps=FOR_EVER) as job:
        job.wait_for(SAVED)


@pytest.mark.parametrize(
    ("options", "saved"),
    [(RUN, [3]), (OFTEN, [1, 2, 3]), (RUN | {"checkpoint_minutes": 0, "checkpoint_every": 2}, [2, 3])],
    ids=["ten minutes", "sooner", "by steps"],
)
def test_the_interval(onnxfit, files, tmp_path, options, saved):
    onnxfit.train(*files, **options, steps=3, checkpoint=tmp_path / "saved")
    assert checkpoints_in(tmp_path / "saved") == saved


def test_ranks_agree_on_when_to_save(onnxfit, files, tmp_path):
    onnxfit.launcher = mpirun(3)
    # Some steps take less than this, and some more.
    onnxfit.train(*files, **RUN, steps=60, checkpoint_minutes=1e-4, checkpoint=tmp_path / "saved", keep=0)
    assert checkpoints_in(tmp_path / "saved")[-1] == 60


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_resumes_and_clears_up(onnxfit, files, autosave, ranks):
    onnxfit.launcher = impatient_mpirun(2) if ranks == 2 else []
    kill_once_saved(onnxfit, onnxfit.launcher)
    assert autosave.stat().st_mode & 0o777 == 0o700
    step = checkpoints_in(autosave)[-1]
    resumed = onnxfit.train(*files, **OFTEN, steps=step + 3, resume=True)
    assert f"after step {step}." in onnxfit.stderr
    assert not autosave.exists()
    assert resumed == onnxfit.train(*files, **RUN, steps=step + 3)


def test_a_short_run_saves_nothing(onnxfit, files):
    onnxfit.train(*files, **RUN, resume=True)
    assert "starts afresh" in onnxfit.stderr and SAVED not in onnxfit.stderr


def test_an_adapter_alone_has_one_too_and_a_signal_brings_it_up_to_date(onnxfit, files, tmp_path):
    outputs = {"out": [], "adapter_out": tmp_path / "adapter", "lora": 1, "lora_target": "*"}
    with Job(onnxfit, **OFTEN, **outputs, steps=FOR_EVER) as job:
        job.wait_for(SAVED).process.terminate()
        assert job.wait() == 128 + signal.SIGTERM
    assert checkpoints_in(tmp_path / "adapter.autosave") == [logged(job.options["log"])[-1]["step"]]


def test_a_second_run_leaves_the_first_ones_weights(onnxfit, files, tmp_path, autosave):
    kill_once_saved(onnxfit)
    first = checkpoints_in(autosave)
    onnxfit.train(*files, **RUN, steps=2)
    assert "of an unfinished run, which --resume would continue" in onnxfit.stderr
    assert checkpoints_in(autosave) == first
    with pytest.raises(Refused, match="another optimizer"):
        onnxfit.train(*files, **RUN, optimizer="sgd", resume=True)
    onnxfit.train(*files, **OFTEN, steps=2)
    assert (autosave.exists(), checkpoints_in(tmp_path / "tuned.onnx.autosave-1")) == (False, first)


def test_a_run_does_not_take_the_folder_of_one_that_is_running(onnxfit, files, tmp_path):
    with Job(onnxfit, **OFTEN, steps=FOR_EVER, log=tmp_path / "first.jsonl") as first:
        first.wait_for(SAVED).process.send_signal(signal.SIGSTOP)
        onnxfit.train(*files, **OFTEN, steps=2)
        assert "could not be saved" in onnxfit.stderr and "another run" in onnxfit.stderr
        assert [path.name for path in tmp_path.glob("*.autosave*")] == ["tuned.onnx.autosave"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_folder_that_cannot_be_written_ends_no_run(onnxfit, files, autosave, ranks):
    onnxfit.launcher = mpirun(2) if ranks == 2 else []
    expected = onnxfit.train(*files, **RUN, steps=4)
    autosave.write_text("in the way")
    assert onnxfit.train(*files, **OFTEN, steps=4) == expected
    assert onnxfit.stderr.count("could not be saved") == 1
    assert autosave.read_text() == "in the way"
