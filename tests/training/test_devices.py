"""Whatever a GPU turns on, turned on here. With a GPU, the same tests run on it."""

import importlib
import inspect
import json
import multiprocessing
import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import infer_auto_device_map
from helpers import (
    QUICK,
    ROOT,
    feature_task,
    free_port,
    in_two_processes,
    random_batch,
    run_python,
    tiny_model,
    write_table,
)
from lifecycle import go_through_it_all
from torch._dynamo.utils import counters
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AutoModelForVisualQuestionAnswering, pipeline

import hf_mcan
from hf_mcan import InputError
from hf_mcan.answering import predictor, workers
from hf_mcan.models import attention, layers

every_family = pytest.mark.parametrize("name", hf_mcan.FAMILIES)


@pytest.fixture
def task(tmp_path):
    return feature_task(tmp_path)


@every_family
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision(name, precision, dtype, task, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
    scaled, scale = [], torch.amp.GradScaler.scale
    monkeypatch.setattr(torch.amp.GradScaler, "scale", lambda self, loss: scaled.append(1) or scale(self, loss))
    if precision == "fp16":  # a step that overflows is skipped, and would move the interruption
        monkeypatch.setattr(torch.amp.GradScaler, "__init__", _with_small_scale(torch.amp.GradScaler.__init__))
    record, types = go_through_it_all(name, task, tmp_path)
    assert dtype in types and record["precision"] == precision and bool(scaled) == (precision == "fp16")


def _with_small_scale(init):
    return lambda self, *arguments, **options: init(self, *arguments, **options | {"init_scale": 16.0})


def test_fp16_skips_the_steps_that_overflow(task, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    record = hf_mcan.train(**task | QUICK | {"epochs": 12}, output=tmp_path / "model", eval=task["data"])
    assert record["scores"]["accuracy"] > 90


@every_family
def test_loader_workers(name, task, tmp_path, monkeypatch):
    collate = hf_mcan.VQACollator.__call__

    def noted(self, examples):
        if torch.utils.data.get_worker_info():
            (tmp_path / "a worker ran").touch()
        return collate(self, examples)

    monkeypatch.setattr(hf_mcan.VQACollator, "__call__", noted)
    go_through_it_all(name, task, tmp_path, workers=1)
    assert (tmp_path / "a worker ran").exists()


@every_family
def test_padded_rows_under_compile(name, task, tmp_path, monkeypatch):
    graphs = []

    def backend(graph, _):  # traced as ever, but not turned into C++, which takes minutes for each family
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    counters.clear()
    compile = partial(torch.compile, backend=backend)
    monkeypatch.setattr(torch, "compile", lambda model, **_: compile(model))
    go_through_it_all(name, task, tmp_path, compile=True)
    assert graphs and not counters["graph_break"]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return in_two_processes("every_family", folder, feature_task(folder))


def test_two_processes_with_workers_and_bf16(two_ranks):
    assert [(rank["world_size"], rank["in_bf16"]) for rank in two_ranks] == [(2, list(hf_mcan.FAMILIES))] * 2


def test_each_process_draws_its_own_noise(two_ranks):
    first, second = (set(rank["draws"]) for rank in two_ranks)
    assert first and second and not first & second


def test_processes_wait_hours_for_one_that_reads_or_encodes(two_ranks):
    assert all(rank["patience"] >= 12 * 3600 for rank in two_ranks)


EXITS_AFTER_A_COLLECTIVE = """
import os, sys
from hf_mcan.support import runtime
sys.setswitchinterval(10)  # so that gloo's thread is not given the GIL in passing
for port in sys.argv[1:]:
    for rank in "01":
        if os.fork() == 0:
            os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
            runtime.connect_processes(on_cpu=True)
            runtime.wait_for_everyone()
            sys.exit()
    print(os.wait()[1], os.wait()[1], flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="starting so many processes afresh would take minutes")
def test_processes_end_cleanly_just_after_a_collective():
    ports = [free_port() for _ in range(8)]  # with no wait at the end, one pair in four aborts
    assert run_python("-c", EXITS_AFTER_A_COLLECTIVE, *ports).stdout.split() == ["0", "0"] * len(ports)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="workers are off by default here")
def test_a_script_with_workers_needs_no_main_guard(task, tmp_path):
    options = {name: str(value) for name, value in task.items()} | QUICK | {"settings": {"workers": 1, "holdout": 0}}
    (script := tmp_path / "script.py").write_text(
        "import multiprocessing, hf_mcan\n"
        "multiprocessing.set_start_method('spawn', force=True)  # the default on macOS\n"
        f"hf_mcan.train(output='model', **{options!r})\n"
    )
    run_python(script, cwd=tmp_path)
    assert (tmp_path / "model" / "config.json").exists()


def test_a_workers_error_is_one_plain_message(task, tmp_path):
    (task["features"] / "7.npy").write_bytes(b"not an array")
    settings = {"workers": 1, "holdout": 0, "standardize_features": False}
    with pytest.raises(InputError, match=r"^Cannot read the features of image 7 [^\n]*$"):
        hf_mcan.train(**task | QUICK | {"settings": settings}, output=tmp_path / "model")


@pytest.mark.parametrize("command", ["demo", "train", "evaluate", "predict", "ask", "extract", "compare", "serve"])
def test_whatever_computes_takes_a_device(cli, command):
    assert "--device" in cli(f"{command} --help")[1]
    if command != "predict":  # its keywords are `PredictOptions`
        assert inspect.signature(getattr(hf_mcan, command)).parameters["device"].default == "auto"


def test_the_device_is_announced_and_a_wrong_one_is_refused(cli, trained, shapes):
    assert "Device: cpu. The network runs in fp32." in cli(f"evaluate {trained} {shapes}/test.csv --device cpu")[2]
    for device, message in (("gpu", "no device 'gpu'"), ("cuda:99", "no cuda")):
        with pytest.raises(InputError, match=message):
            hf_mcan.evaluate(trained, shapes / "test.csv", device=device)


def test_apples_gpu_is_taken_only_when_named_and_never_by_several_processes(trained, picture, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert hf_mcan.ask(trained, picture, "Is it red?")[0]["answer"] == "yes"
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr("transformers.pipelines.base.is_torch_mps_available", lambda: True)
    assert pipeline("vqa", model=str(trained)).device.type == "cpu"
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="cannot share mps"):
        hf_mcan.ask(trained, picture, "Is it red?", device="mps")


@every_family
def test_where_each_shape_costs_memory_the_padding_stays(name, monkeypatch):
    model, counts = tiny_model(name), set()
    batches = [random_batch((5, 2, 7), (4, 12, last)) for last in (1, 5, 9)]
    expected = [model(**batch).logits for batch in batches]
    monkeypatch.setattr(layers, "PADDED_DEVICES", {"cpu"})
    model.model.standardizer.register_forward_hook(lambda _, __, output: counts.add(len(output)))
    assert_close([model(**batch).logits for batch in batches], expected, atol=2e-5, rtol=1e-4)
    assert counts == {36}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_trained_model_with_a_text_encoder_loads_in_half_precision(dtype, shapes, encoder, text_encoder, tmp_path):
    options = {"encoder": encoder, "text_encoder": text_encoder, "epochs": 15, "settings": {"holdout": 0}}
    hf_mcan.train(shapes / "train.csv", tmp_path, **options)
    model = AutoModelForVisualQuestionAnswering.from_pretrained(tmp_path, dtype=dtype)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    vqa = pipeline("vqa", model=str(tmp_path), dtype=dtype)
    assert vqa(shapes / "images" / "test-blue-0.png", "What colour is it?")[0]["answer"] == "blue"


@pytest.fixture(scope="module")
def simulated(shapes, default_parts, tmp_path_factory):
    options = default_parts | {"data": shapes / "test.csv", "picture": shapes / "images" / "test-red-0.png"}
    run_python(
        ROOT / "tests/on_simulated_device.py",
        folder := tmp_path_factory.mktemp("sim"),
        json.dumps(options, default=str),
    )
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("name", [*hf_mcan.FAMILIES, "default", "split"])
def test_a_second_device_gives_what_the_cpu_does(simulated, name):
    assert simulated[name][0] == pytest.approx(simulated[name][1], abs=1e-3)


def test_the_host_waits_for_the_device_only_to_find_the_rows(simulated):
    assert simulated["waits"] == [2, 2]


@pytest.mark.parametrize("name", [*hf_mcan.FAMILIES, "mcan-pretrained"])
def test_data_parallels_replicas_train(name, monkeypatch):
    replicating = importlib.import_module("torch.nn.parallel.replicate")

    def broadcast(tensors, devices, detach=False):  # the one step that needs CUDA
        return [[one.detach() if detach else one.clone() for one in tensors] for _ in devices]

    monkeypatch.setattr(replicating, "_broadcast_coalesced_reshape", broadcast)
    model, labels = tiny_model(name).train(), torch.rand(3, 7)
    replicas = replicating.replicate(model, [0, 1])
    assert not list(replicas[0].parameters())
    sum(one(**random_batch(seed=n), labels=labels).loss for n, one in enumerate(replicas)).backward()
    assert all(one.grad is not None for one in model.parameters() if one.requires_grad)


@every_family
def test_a_device_map_keeps_the_layers_together(name):
    model = tiny_model(name)
    size = sum(one.nbytes for one in model.model.state_dict().values())
    memory = {0: size * 3 // 4, 1: 3 * size, "cpu": 9 * size}
    places = infer_auto_device_map(model, memory, no_split_module_classes=model._no_split_modules)
    assert not any(module.startswith("model.") for module in places)


def test_a_gpus_attention_meets_few_shapes_and_never_cudnn(monkeypatch):
    model, shapes, fused = tiny_model("mcan"), set(), F.scaled_dot_product_attention
    batches = [random_batch((words, 2), (3, regions)) for words in (3, 9, 14) for regions in (17, 25, 32)]
    expected = [model(**batch).logits for batch in batches]
    monkeypatch.setitem(layers.BUCKETS, "cpu", layers.BUCKETS["cuda"])
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a: shapes.add((a[0].shape, a[1].shape)) or fused(*a))
    assert_close([model(**batch).logits for batch in batches], expected, atol=2e-5, rtol=1e-4)
    assert len(shapes) == 3  # words, regions, and one to the other
    with attention.shape_free_kernels(SimpleNamespace(is_cuda=True)):
        assert torch.backends.cuda.mem_efficient_sdp_enabled() and not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("free", "count"), [(64, 0), (200, 2), (8000, 4)])
def test_there_are_as_many_workers_as_shared_memory_has_room_for(free, count, monkeypatch):
    monkeypatch.setattr(workers.shutil, "disk_usage", lambda _: SimpleNamespace(free=free * 2**20))
    monkeypatch.setattr(workers.os, "cpu_count", lambda: 16)
    assert workers.worker_count(torch.device("cuda"), 999, lambda: {"visual_feats": torch.empty(15 * 2**18)}) == count


@pytest.mark.parametrize(("batches", "cores", "count"), [(25, 16, 0), (999, 2, 1), (999, 1, 0)])
def test_a_gpu_gets_no_workers_for_a_short_epoch_and_no_more_than_there_are_cores(batches, cores, count, monkeypatch):
    monkeypatch.setattr(workers.os, "cpu_count", lambda: cores)
    assert workers.worker_count(torch.device("cuda"), batches, lambda: {"visual_feats": torch.empty(9)}) == count


def test_a_batch_larger_than_the_data_is_planned_for_a_gpu(task, tmp_path, monkeypatch):
    planned = []

    def as_for_a_gpu(device, *rest):
        planned.append(workers.worker_count(torch.device("cuda"), *rest))
        return planned[-1]

    monkeypatch.setattr("hf_mcan.training.arguments.worker_count", as_for_a_gpu)
    hf_mcan.prepare(**task | QUICK, batch_size=512).with_recipe(tmp_path)
    assert planned == [0]


def test_a_redirected_answer_outside_the_code_page_is_printed(task, tmp_path):
    rows = [{"image_id": 0, "question": "which", "answer": "żółty 黄"}]
    hf_mcan.train(rows, tmp_path / "model", features=task["features"], **QUICK)
    command = ["-m", "hf_mcan", "ask", tmp_path / "model", "0", "which", "--features", task["features"]]
    windows = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "żółty 黄" in run_python(*command, env=windows, encoding="utf-8").stdout


def test_scoring_with_workers(trained, shapes, monkeypatch):
    expected, asked = hf_mcan.predict(trained, shapes / "train.csv"), []
    monkeypatch.setattr(predictor, "worker_count", lambda device, count, first_batch: asked.append(first_batch()) or 1)
    assert hf_mcan.predict(trained, shapes / "train.csv") == expected and asked


def test_no_kernel_is_looked_for_on_the_hub(trained, monkeypatch):
    asked = []
    monkeypatch.setattr(hf_mcan.VQAForAnswering, "set_use_kernels", lambda _, use, *rest: asked.append(use))
    AutoModelForVisualQuestionAnswering.from_pretrained(trained)
    assert asked == [False]


def test_running_out_of_memory_names_the_batch_size(tmp_path):
    from forked import run

    np.save(tmp_path / "0.npy", np.ones((4096, 4), np.float32))
    table = write_table(tmp_path / "a.csv", [{"image_id": 0, "question": "q", "answer": "a"}] * 64)
    options = QUICK | {"data": table, "features": tmp_path / "0.npy", "output": tmp_path / "model", "batch_size": 64}
    ending = run("train", options | {"device": "cpu"} if torch.cuda.is_available() else options, memory=4 * 2**30)
    assert ending.status == 2 and "Out of memory" in ending.message and "--batch-size" in ending.message


def test_answering_halves_a_batch_that_does_not_fit(trained, shapes, monkeypatch):
    expected, forward = hf_mcan.predict(trained, shapes / "test.csv"), hf_mcan.MCANModel.fuse

    def cramped(self, inputs, output_attentions):
        if len(inputs.word_vectors) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, inputs, output_attentions)

    monkeypatch.setattr(hf_mcan.MCANModel, "fuse", cramped)
    assert hf_mcan.predict(trained, shapes / "test.csv") == expected
