"""The package among threads, signals, launchers and other libraries, and its command."""

import logging
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from harness import Refused, mpirun, run_onnxruntime
from jobs import checkpoints_in
from models import classified, linear
from numpy.testing import assert_allclose, assert_equal
from replica_models import assert_same_weights
from test_nonfinite import FAULTS, spoiled

import onnxfit

FOR_EVER = 1 << 60


def test_the_functions_are_the_commands(command, path, tmp_path, rng):
    data, options = command.data_file(classified(rng)), {"loss": "cross-entropy", "replicas": 2}
    expected = command.train(path, data, steps=3, **options)
    result = onnxfit.train(path, data, tmp_path / "own.onnx", steps=3, **options)
    assert [report.loss for report in result.steps] == command.losses
    assert onnx.load(tmp_path / "own.onnx") == expected
    assert onnxfit.evaluate(path, data, **options).loss == command.eval(path, data, **options)["loss"]
    assert onnxfit.plan(path, data, **options)["collectives"] == command.plan(path, data, **options)["collectives"]
    assert onnxfit.inspect(path, freeze="w") == command.inspect(path, freeze="w")
    assert onnxfit.operators() == command("operators").split()
    onnxfit.run(path, data, tmp_path / "own.npz")
    assert_allclose(np.load(tmp_path / "own.npz")["y"], run_onnxruntime(onnx.load(path), np.load(data))["y"], atol=1e-5)


@pytest.mark.filterwarnings("ignore:Interrupted")
@pytest.mark.parametrize("call", ["fit", "train", "evaluate"])
def test_another_thread_runs_and_can_interrupt(command, path, tmp_path, rng, call):
    model = onnxfit.Model(path, loss="cross-entropy", batch_size=1, threads=1, device="reference")
    # These take long, and call no Python. A call that got to the last example would raise another error.
    many = np.zeros((1 << 20, 4), np.float32), np.zeros(1 << 20, np.int64)
    many[0][-1] = np.nan
    data = command.data_file(classified(rng))
    calls = {
        "fit": lambda: model.fit(data, steps=FOR_EVER),
        "train": lambda: onnxfit.train(path, data, tmp_path / "x", loss="cross-entropy", steps=FOR_EVER, replicas=2),
        "evaluate": lambda: model.evaluate(many),
    }
    # A shell starts a background job with this signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        calls[call]()
    signal.signal(signal.SIGINT, handler)
    assert np.isfinite(model.step(classified(rng)).loss)
    assert not (tmp_path / "x").exists()


def test_ctrl_c_saves_a_checkpoint_first(command, path, tmp_path, rng):
    options = {"loss": "cross-entropy", "batch_size": 4, "lr": 0.1, "steps": 9}
    data = command.data_file(classified(rng))
    expected = command.train(path, data, **options)

    def interrupt(report):
        if report.step == 4:
            raise KeyboardInterrupt

    options |= {"checkpoint": tmp_path / "saved", "resume": True}
    with pytest.raises(KeyboardInterrupt), pytest.warns(onnxfit.Warning, match="step 4 are in the checkpoint"):
        onnxfit.train(path, data, tmp_path / "own.onnx", on_step=interrupt, **options)
    assert onnxfit.train(path, data, tmp_path / "own.onnx", **options).steps[0].step == 5
    assert onnx.load(tmp_path / "own.onnx") == expected


@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_stays_finite_and_usable_after_a_fault(command, rng, fault):
    graph, arrays, _ = spoiled(rng, fault)
    good, bad = ({name: array[part] for name, array in arrays.items()} for part in (slice(4), slice(8, 12)))
    model = onnxfit.Model(command.model_file(graph), loss="mse", lr=0.01)
    model.step(good)
    before = model.weights()
    with pytest.raises(onnxfit.UserError, match="step 2: "):
        model.step(bad)
    with pytest.raises(onnxfit.UserError, match="step 2: the gradient or the update"):
        model.step(good, lr=1e300)
    if fault != "gradient":
        assert_equal(model.weights(), before)
    # A moment that was not finite would show now.
    assert [report.step for report in model.fit(good, steps=2).steps] == [2, 3]
    assert all(np.isfinite(value).all() for value in model.weights().values())
    before = model.weights()
    with pytest.warns(onnxfit.Warning, match="Skipped"):
        assert model.fit(bad, skip_nonfinite=True).steps[0].skipped
    assert_equal(model.weights(), before)


def test_a_later_batch_with_nan_is_named_and_the_checkpoint_has_the_steps_before(path, rng, tmp_path):
    batches = [classified(rng) for _ in range(3)]
    batches[2]["x"][7, 0] = np.nan
    with pytest.raises(onnxfit.UserError, match=r'read NaN from .*batch 2: array "x", example 7.* step 2 are in the'):
        onnxfit.Model(path, loss="cross-entropy", checkpoint=tmp_path / "saved").fit(batches)
    assert checkpoints_in(tmp_path / "saved") == [2]


def test_an_exception_of_the_callers_keeps_its_type_and_a_warning_says_where_the_weights_are(
    command, path, tmp_path, rng
):
    data = command.data_file(classified(rng))
    expected = command.train(path, data, loss="cross-entropy", steps=3)
    with pytest.raises(ZeroDivisionError), pytest.warns(onnxfit.Warning, match="step 3 are kept in") as heard:
        onnxfit.train(path, data, tmp_path / "x", loss="cross-entropy", steps=9, on_step=lambda at: 1 / (3 - at.step))
    assert onnx.load(str(heard[0].message).split(" in ", 1)[1]) == expected


@pytest.mark.parametrize("progress", [False, True])
def test_what_matters_is_a_warning_at_the_callers_line(path, rng, tmp_path, caplog, progress):
    caplog.set_level(logging.INFO, "onnxfit")
    arrays, options = classified(rng), {"loss": "cross-entropy", "checkpoint": tmp_path / "\x1b", "resume": True}
    onnxfit.Model(path, **options).fit(arrays)
    with pytest.warns(onnxfit.Warning, match="saved with `lr` 0.0001") as heard:
        onnxfit.Model(path, **options).fit(arrays, lr=0.5, epochs=2, progress=progress)
    assert [warning.filename for warning in heard] == [__file__]
    assert "\\x1b holds no checkpoint" in caplog.text and "saved with" not in caplog.text
    with pytest.raises(onnxfit.UserError, match=r"^\\x1b: cannot open"):
        onnxfit.Model("\x1b")


def test_label_names_in_memory_are_checked(path, rng):
    named, renumbered = (classified(rng) | {"label_names": np.array(list(names))} for names in ("abc", "bca"))
    model = onnxfit.Model(path, loss="cross-entropy")
    model.fit(named)
    for call in (model.fit, model.evaluate, model.step, model.gradients):
        with pytest.raises(onnxfit.UserError, match='its class 0 is "b"'):
            call(renumbered)
    with pytest.warns(onnxfit.Warning, match='its class 0 is "b"'):
        model.predict(renumbered)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
@pytest.mark.parametrize(
    "call",
    ["onnxfit.train('model.onnx', 'data.npz', 'x', ", "onnxfit.Model('model.onnx').fit('data.npz', "],
    ids=["train", "fit"],
)
def test_a_fatal_signal_saves_first(command, path, python, tmp_path, rng, call, name):
    command.data_file(classified(rng))
    script = f"""
import signal, onnxfit
signal.signal(signal.{name}, signal.SIG_DFL)
send = lambda report: report.step == 3 and signal.raise_signal(signal.{name})
{call}loss="cross-entropy", steps=9, checkpoint="saved", on_step=send)
"""
    python("-c", script, status=-getattr(signal, name))
    assert checkpoints_in(tmp_path / "saved") == [3]


def test_a_forked_child_works_or_gets_an_error(command, python, rng):
    command.model_file(linear(rng, 512))
    script = """
import os, signal, threading, numpy as np, onnxfit
model = onnxfit.Model("model.onnx", loss="cross-entropy", threads=2, batch_size=4096)
batch = np.ones((4096, 4), np.float32), np.zeros(4096, np.int64)
def step_in_child():
    if os.fork() == 0:
        signal.alarm(60)
        try:
            print(model.step(batch).step, flush=True)
        except onnxfit.Error as error:
            print(error, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
model.step(batch)
step_in_child()
def fork_on_another_thread(report):
    thread = threading.Thread(target=step_in_child)
    thread.start()
    thread.join()
model.fit(batch, on_step=fork_on_another_thread)
"""
    between_calls, during_one = python("-c", script).stdout.splitlines()
    assert between_calls == "2"
    assert '"spawn"' in during_one


def test_an_exception_of_the_callers_keeps_the_steps_so_far(command, path, rng):
    arrays = classified(rng)
    command.train(path, arrays, loss="cross-entropy", steps=4, no_shuffle=True)
    model = onnxfit.Model(path, loss="cross-entropy", no_shuffle=True, steps=9)

    def look_and_stop(report):
        assert model.evaluate(arrays).loss == pytest.approx(command.losses[report.step])
        raise KeyError

    with pytest.raises(KeyError):
        model.fit(arrays, on_step=look_and_stop)
    with pytest.raises(ZeroDivisionError):
        model.fit(arrays for count in (2, 1, 0) if 1 / count)
    report = model.step(arrays)
    assert (report.step, report.loss) == (3, command.losses[2])


def test_threads_take_turns(path, rng):
    arrays = classified(rng)
    shared, alone = (onnxfit.Model(path, loss="cross-entropy", lr=0.01, threads=1) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(lambda _: (shared.predict(arrays), shared.step(arrays))[1], range(200)))
    assert sorted(report.step for report in reports) == [alone.step(arrays).step for _ in range(200)]
    assert_equal(shared.weights(), alone.weights())


def test_daemon_threads_may_be_training_at_exit(command, path, python, rng):
    command.data_file(classified(rng))
    script = f"""
import threading, numpy, onnxfit
batch = dict(numpy.load("data.npz"))
def start(work):
    started = threading.Event()
    model = onnxfit.Model("model.onnx", loss="cross-entropy", steps={FOR_EVER}, threads=1)
    threading.Thread(target=work, args=(model, started.set), daemon=True).start()
    started.wait()
start(lambda model, signal: model.fit(batch, on_step=lambda report: signal()))
start(lambda model, signal: model.fit(signal() or batch for _ in iter(int, 1)))
start(lambda model, signal: all(signal() or model.step(batch) for _ in iter(int, 1)))
"""
    assert python("-c", script).stderr == ""


@pytest.mark.parametrize("imports", ["onnxfit, onnx, onnxruntime", "onnxruntime, onnx, onnxfit"])
def test_other_libraries_in_either_order(path, python, imports):
    script = f"""
import {imports}
import numpy as np
x = np.ones((2, 4), np.float32)
model = onnxfit.Model("model.onnx", loss="cross-entropy", threads=2)
model.step((x, [0, 1]))
model.save("tuned.onnx")
onnx.checker.check_model("tuned.onnx")
assert np.allclose(onnxruntime.InferenceSession("tuned.onnx").run(None, dict(x=x))[0], model.predict(x)["y"], atol=1e-6)
assert (np.float32(1e-37) / np.float32(100)).view(np.int32) != 0, "denormals are flushed"
"""
    python("-c", script)


def test_mpi_from_the_package(command, path, python, tmp_path, rng):
    expected = command.train(path, classified(rng), loss="cross-entropy", steps=3, lr=0.1)
    script = """
import onnxfit
onnxfit.train("model.onnx", "data.npz", "own.onnx", loss="cross-entropy", steps=3, lr=0.1, threads=1)
try:
    onnxfit.Model("model.onnx")
except onnxfit.UserError:
    print(onnxfit.rank())
"""
    assert sorted(python("-c", script, launcher=mpirun(2)).stdout.replace("\n", "")) == ["0", "1"]
    assert_same_weights(onnx.load(tmp_path / "own.onnx"), expected, 1e-5)


def test_the_command(command, python):
    assert python("-m", "onnxfit", "--version").stdout == f"onnxfit {onnxfit.__version__}\n"
    assert "missing.onnx" in python("-m", "onnxfit", "inspect", "missing.onnx", status=2).stderr
    with pytest.raises(Refused, match="Python package"):
        command("prepare", "model.onnx", "--help")


def test_the_command_loads_no_extra_for_arrays(python):
    script = "import sys, onnxfit.__main__; print({'transformers', 'pyarrow', 'PIL', 'openpyxl'} & set(sys.modules))"
    assert python("-c", script).stdout == "set()\n"
