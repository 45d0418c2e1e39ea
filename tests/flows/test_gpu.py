import pytest
import torch

from ratchet import run_recipe

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_run_improves_and_resumes_on_an_accelerator(recipe, prefect, device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"torch finds no {device} device")
    run_recipe(recipe, overrides=[f"device={device}", "iterations=1"])
    status = run_recipe(recipe, overrides=[f"device={device}"]).status()
    assert (status["baseline"]["reward"], status["iterations"][1]["eval"]["reward"]) == (0, 1)
