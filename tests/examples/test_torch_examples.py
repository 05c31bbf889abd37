import importlib
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture
def import_example(data_directory, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "docs" / "examples")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # synchronization dominates on models this small
    yield importlib.import_module
    torch.set_num_threads(thread_count)


def test_neural_tagger_trains_with_each_loss(import_example):
    accuracies = import_example("neural_tagger").main(epochs=4, limit=300)
    assert len(accuracies) == 3 and min(accuracies.values()) > 0.7


def test_attention_updates_alphas(import_example):
    accuracy, alphas, _ = import_example("sparse_attention").main(epochs=4, limit=300)
    assert accuracy > 0.7 and (alphas != 1.5).all()


def test_birkhoff_layer_trains_from_zero_initialization(import_example):
    first, *_, last = import_example("birkhoff_layer").main(steps=60)
    assert last > max(0.7, first + 0.1)
