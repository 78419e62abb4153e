"""The launches of the image models, and of networks of convolutions, compute them."""

import pytest

from tests.cuda.convolving import CHECKS
from tests.models.test_vision import check_tiny
from tests.models.vision import NETWORKS
from tests.nn.test_convolution import check_network


@pytest.mark.parametrize("name", ["resnet", "resnet-basic", "dinov2", "clip", "siglip"])
def test_a_tiny_checkpoint(backend, name):
    check_tiny(name, "cuda", "float16")


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_of_layers(either_backend, name):
    check_network(name, "cuda", "float16")


@pytest.mark.parametrize(("check", "pairs"), CHECKS, ids=[check.__name__ for check, _ in CHECKS])
def test_the_ragged_cases_reach_their_kernels(backend, check, pairs):
    check(*pairs[0], small=True)
